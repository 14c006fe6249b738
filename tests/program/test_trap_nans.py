"""`trap_nans` and `profile` under the libraries' own autodiff and compilers."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance.test_debugging import FLOWS, lengths, logs, marked


@pytest.mark.parametrize("flow", FLOWS)
def test_torchs_backward_through_a_compiled_function(flow):
    f = pa.compile(lambda x: FLOWS[flow](lengths, x))
    x = torch.tensor([0.0, 3.0], requires_grad=True)
    message = f":{marked(lengths)}: the gradient of multiply made a NaN"
    with pa.trap_nans():
        loss = f(x)
        with pytest.raises(pa.NanError, match=message):
            loss.backward()
    f(x).backward()
    assert x.grad.isnan().tolist() == [True, False]


def test_a_graph_that_torch_compiled_before_the_trap():
    x = torch.tensor([0.0, 3.0], requires_grad=True)
    for f, given, what in ((logs, -x.detach(), "log"), (lengths, x, "the gradient of multiply")):
        compiled = pa.compile(f)
        graph = torch.compile(lambda x, f=compiled: 2 * f(x), backend="eager", fullgraph=True)
        graph(given)
        with pytest.raises(pa.NanError, match=f":{marked(f)}: {what} made"), pa.trap_nans():
            graph(given).backward()


def test_a_function_that_the_tape_cannot_follow_raises_without_its_line():
    gradient = pa.value_and_grad(lambda x: torch.sqrt(x * x).sum())
    with pytest.raises(pa.NanError, match="cannot follow it to find the line"), pa.trap_nans():
        gradient(torch.zeros(2))


@pytest.mark.parametrize("f", [logs, pa.compile(logs), pa.vmap(logs), pa.remat(logs)])
@pytest.mark.parametrize(
    ("hide", "ones"), [(jax.jit, jnp.ones), (mx.compile, mx.ones), (torch.vmap, torch.ones)]
)
def test_hidden_values_are_refused(f, hide, ones):
    with pytest.raises(pa.TraceError, match="trap_nans needs values"), pa.trap_nans():
        hide(lambda x: f(x))(ones((2, 2)))


def test_a_profile_refuses_hidden_values():
    with pytest.raises(pa.TraceError, match="profile needs real arrays"):
        jax.jit(pa.compile(logs).profile)(jnp.ones(2))


def test_a_sharded_program():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["a"])
    x = jax.device_put(np.float32([1, -1]), jax.NamedSharding(mesh, jax.P("a")))
    assert len(x.devices()) == 2
    with pa.trap_nans():
        with pytest.raises(pa.NanError, match=f":{marked(logs)}: log made"):
            pa.compile(logs)(x)
        assert pa.compile(logs)(abs(x)) == 0


def test_each_program_is_captured_once_and_the_plain_one_is_kept(capsys):
    @pa.compile
    def f(x):
        print("captured")
        return x / x

    before = f.program(np.ones(2))
    for _ in range(2):
        with pa.trap_nans():
            f(np.ones(2))
        assert np.isnan(f(np.zeros(2))).all()
    assert f.program(np.ones(2)) is before
    assert capsys.readouterr().out.count("captured") == 2


def test_kernels_that_were_first_made_in_a_trap_keep_no_checks():
    ratio = pa.fuse(lambda xp, x: xp.sqrt(x * x))
    gradient = pa.value_and_grad(lambda x: ratio(x).sum())
    with pytest.raises(pa.NanError, match="the gradient of <lambda>"), pa.trap_nans():
        gradient(np.zeros(2))
    assert np.isnan(gradient(np.zeros(2))[1]).all()

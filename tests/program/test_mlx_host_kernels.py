"""MLX's arrays in host kernels, and under MLX's own transformations, against torch."""

import threading

import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

X = np.random.default_rng(0).uniform(0.5, 1.5, (4, 6)).astype(np.float32)


def energy(x):
    xp = pa.namespace(x)
    return xp.sum(xp.tanh(x @ x.mT / 8) * xp.sum(x, axis=1))


def torch_curvature():
    return torch.func.grad(lambda x: (torch.func.grad(energy)(x) ** 2).sum())(torch.tensor(X))


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "float16", "int8", "bool"])
@pytest.mark.parametrize(
    "view",
    [
        lambda xp, x: x.T,
        lambda xp, x: x[::-1, 1::2],
        lambda xp, x: x[2],
        lambda xp, x: x[1, 1],
        lambda xp, x: xp.broadcast_to(x[:1], (3, 6)),
    ],
)
def test_a_pending_view_is_read_as_it_is(view, dtype):
    f = pa.compile(lambda x: pa.namespace(x).where(x == x, x, x)[None] * x)
    host = pa.to_device(np.arange(24).reshape(4, 6) % 11, "numpy").astype(
        pa.plugin.host_dtype(dtype)
    )
    x = view(mx, pa.to_device(host, "mlx"))
    assert f.program(x).nodes[0].primitive.name == "host_kernels"
    assert np.array_equal(pa.to_device(f(x), "numpy"), (view(np, host) * view(np, host))[None])


def test_a_step_in_place_changes_no_array_that_shares_its_memory():
    x = mx.array(X)
    flat, pending = x.reshape(-1), x * 2
    mx.eval(flat)
    _, new = optim.update(optim.setup(optim.SGD(1.0), x), x, mx.ones(X.shape), inplace=True)
    assert new is x
    assert_close([x, flat, pending], [X - 1, X.ravel(), X * 2])


def test_mlx_differentiates_it_by_kernels():
    with pa.record() as taken:
        found = mx.grad(pa.compile(energy))(mx.array(X))
    assert {route.kind for route in taken if route.op == "matmul"} >= {"kernel"}
    assert_close(found, torch.func.grad(energy)(torch.tensor(X)))


def test_mlx_differentiates_it_twice_and_forwards():
    f, x = pa.compile(energy), mx.array(X)
    assert_close(mx.grad(lambda x: (mx.grad(f)(x) ** 2).sum())(x), torch_curvature())
    _, along = torch.func.jvp(torch.func.grad(energy), *[(torch.tensor(X),)] * 2)
    assert_close(mx.jvp(mx.grad(f), [x], [x])[1][0], along)


def test_a_call_on_an_inner_gradient_keeps_the_outer_one():
    squares = pa.compile(lambda x: (x * x).sum())
    assert_close(mx.grad(lambda x: squares(mx.grad(energy)(x)))(mx.array(X)), torch_curvature())


def test_a_check_for_nans_keeps_the_outer_gradient():
    with pa.trap_nans():
        found = mx.grad(lambda x: pa.relu(mx.grad(energy)(x) ** 2).sum())(mx.array(X))
    assert_close(found, torch_curvature())


def test_an_array_that_it_closes_over_gets_its_gradient():
    found = mx.grad(lambda w: pa.compile(lambda x: energy(x * w))(mx.ones(6)))(mx.array(X))
    assert_close(found, torch.func.grad(energy)(torch.tensor(X)))


def test_a_result_that_is_not_used_adds_no_nan():
    f = pa.compile(lambda x: (x * 3, pa.namespace(x).sqrt(x)))
    assert mx.grad(lambda x: f(x)[0].sum())(mx.zeros(2)).tolist() == [3, 3]
    slope, x = mx.grad(lambda x: (f(x)[0] ** 2).sum()), mx.zeros(2)
    assert mx.grad(lambda x: slope(x).sum())(x).tolist() == [18, 18]
    assert mx.jvp(slope, [x], [x + 1])[1][0].tolist() == [18, 18]
    rows = mx.vmap(lambda dy: mx.vjp(lambda x: f(x)[0], [x], [dy])[1][0])(mx.eye(2))
    assert rows.tolist() == [[3, 0], [0, 3]]


def test_a_batch_of_gradients_goes_back_through_one_call():
    f, x = pa.compile(lambda x: x * x), mx.array([1.0, 2.0])
    assert mx.vmap(lambda dy: mx.vjp(f, [x], [dy])[1][0])(mx.eye(2)).tolist() == [[2, 0], [0, 4]]


def test_another_threads_gradient_is_not_taken_for_this_ones():
    f, found = pa.compile(lambda x: x + 1), []

    def beside(x):
        thread = threading.Thread(target=lambda: found.append(f.program(mx.array(X))))
        thread.start(), thread.join()
        return x.sum()

    mx.grad(beside)(mx.ones(1))
    assert found[0].nodes[0].primitive.name == "host_kernels"

"""A gradient is whole and the same on every backend, or it is an error."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import scipy.special
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import portarr as pa
from portarr.dispatch import autodiff
from portarr.standard.elementwise import ELEMENTWISE
from portarr_conformance import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NATIVE = ["torch:cpu", "mlx", "jax:cpu:0"]
both_ways = pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])


def gradient(f, device, x=(1, 2), run=lambda f: f):
    return run(pa.value_and_grad(lambda x: f(pa.namespace(x), x)))(
        pa.to_device(np.array(x, np.float32), device)
    )[1]


@both_ways
@pytest.mark.parametrize("device", ["numpy", *NATIVE])
@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (lambda xp, x: xp.asarray([2 * x[0], 3 * x[1]]), [3, 4]),
        (lambda xp, x: xp.asarray([[x[0], 5.0], [1.0, x[0]]]), [3, 1]),
        (lambda xp, x: xp.linspace(x[0], x[1], 3), [2.5, 2.5]),
        (lambda xp, x: xp.full((3,), x[1]), [1, 4]),
        (lambda xp, x: xp.full_like(x, x[1]), [1, 3]),
    ],
)
def test_an_array_that_is_made_of_elements(device, run, made, expected):
    assert_close(gradient(lambda xp, x: xp.sum(made(xp, x)) + xp.sum(x), device, run=run), expected)


@pytest.mark.parametrize("device", NATIVE)
@pytest.mark.parametrize(
    ("part", "whole"),
    [
        (lambda x: (np.sqrt(4.0) * x).sum(), [3, 3]),
        (lambda x: np.sum(np.square(x)), [3, 5]),
        (lambda x: scipy.special.erf(x).sum(), 1 + 2 / np.sqrt(np.pi) * np.exp([-1, -4])),
        (lambda x: float(x[0]), [2, 1]),
        (lambda x: float(pa.to_device(x, "numpy").sum()), [2, 2]),
    ],
)
def test_no_way_out_of_a_library_drops_a_part(device, part, whole):
    try:
        found = gradient(lambda xp, x: xp.sum(x) + part(x), device)
    except Exception as error:
        assert any(word in str(error).lower() for word in ("gradient", "grad", "trace"))
    else:
        assert_close(found, whole)


@pytest.mark.parametrize("device", NATIVE[:2])
def test_a_constant_may_leave_its_library(device):
    constant = pa.to_device(np.float32([3, 4]), device)

    def loss(xp, x):
        return xp.sum(x) * float(constant[0]) * float(np.asarray(pa.stop_gradient(x))[1])

    assert_close(gradient(loss, device), [6, 6])


@both_ways
@pytest.mark.parametrize("device", ["numpy", *NATIVE])
def test_an_operation_does_not_drop_what_its_callable_closes_over(device, run):
    apply = pa.op(lambda f, x: f(x))
    apply.gradient(lambda dy, y, f, x: (None, dy * y / x))
    with pytest.raises(pa.PortarrError, match="argument"):
        gradient(lambda xp, x: xp.sum(apply(lambda own: own * x, x)), device, run=run)


def test_an_autodiff_that_cannot_take_a_rule_says_so(monkeypatch):
    gradient(lambda xp, x: xp.sum(x), "torch")
    own = autodiff.registered["torch"]
    monkeypatch.setattr(type(own), "with_rule", autodiff.Autodiff.with_rule)
    double = pa.op(lambda x: x * 2)
    double.gradient(lambda dy, y, x: (dy * 3,))
    assert_close(double(torch.ones(1)), [2])
    with pytest.raises(pa.GradientError, match="implement with_rule"):
        gradient(lambda xp, x: xp.sum(double(x)), "torch")


@both_ways
@pytest.mark.parametrize("device", ["numpy", *NATIVE])
def test_work_that_a_mask_discards(device, run):
    x = pa.to_device(np.float32([4, -4]), device)

    def branches(xp, w):
        def one(x):
            return pa.cond(x > 0, lambda x: w * pa.namespace(x).sqrt(x), lambda x: w * x, x)

        return xp.sum(pa.vmap(one)(x))

    def turns(xp, w):
        def one(x):
            return pa.while_loop(
                lambda x: x > 3, lambda x: w * pa.namespace(x).sqrt(x), x, max_steps=2
            )

        return xp.sum(pa.vmap(one)(x))

    assert_close(gradient(branches, device, 1, run), -2.0)
    if run is pa.compile or "jax" not in device:  # JAX's own autodiff refuses a while loop
        assert_close(gradient(turns, device, 1, run), 2.0)


@both_ways
@pytest.mark.parametrize("device", ["numpy", *NATIVE])
def test_rows_that_are_ignored_or_hidden_may_hold_anything(device, run):
    target, mask = pa.to_device((np.int32([0, -100]), np.array([[True, False]])), device)
    found = gradient(
        lambda xp, x: pa.cross_entropy(x, target, ignore_index=-100),
        device,
        [[0, 0], [np.nan, np.inf]],
        run,
    )
    assert_close(found, [[-0.5, 0.5], [0, 0]])
    logits = pa.to_device(np.float32([[0, 0], [np.nan, np.inf]]), device)
    loss = run(pa.cross_entropy)(logits, target, ignore_index=-100, label_smoothing=0.5)
    assert_close(loss, np.log(2))
    found = gradient(
        lambda xp, x: xp.sum(pa.attention(x[:, :1], x, x, mask=mask)),
        device,
        [[[1], [np.nan]]],
        run,
    )
    assert_close(found, [[[1], [0]]])


@both_ways
@pytest.mark.parametrize("device", ["numpy", *NATIVE])
@pytest.mark.parametrize("offset", [0, np.array(0, np.int32)])
def test_the_empty_end_of_a_cache_may_hold_anything(device, run, offset):
    def loss(x, offset):
        return pa.namespace(x).sum(pa.attention(x[:, :1], x, x, causal=True, offset=offset))

    args = pa.to_device((np.float32([[[1], [np.nan]]]), offset), device)
    assert_close(run(pa.value_and_grad(loss))(*args)[1], [[[1], [0]]])


def test_a_read_that_mlx_refuses_raises_inside_a_gradient():
    script = """
import mlx.core as mx, numpy as np, portarr as pa
f = pa.value_and_grad(lambda x: (np.asarray(x), x.sum())[1])
mx.compile(lambda x: f(x)[1])(mx.ones(2))
"""
    # In another process, as MLX goes on tracing after such an error.
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 1 and "ValueError: [eval]" in run.stderr


def test_the_libraries_own_transformations_take_the_corrected_functions():
    (transposed,) = jax.linear_transpose(pa.compile(lambda x: x / 2), x := jnp.ones(2))(x)
    assert_close(transposed, [0.5, 0.5])
    assert_close(mx.compile(pa.relu, shapeless=True)(mx.array([-1.0, 2.0])), [0, 2])
    x = torch.tensor([[1.0, 3.0]])
    assert_close(make_fx(lambda x: pa.layer_norm(pa.gelu(x)))(x)(x), [[-1, 1]], rtol=1e-4)
    signed = torch.func.grad(lambda x: pa.namespace(x).copysign(x, -1.0))
    assert_close(torch.vmap(signed)(x[0]), [-1, -1])


ACTIVATIONS = "relu gelu sigmoid log_sigmoid silu softplus mish hardswish erf leaky_relu elu"
OF_REAL_NUMBERS = [
    name
    for name in ELEMENTWISE
    if not name.startswith(
        ("bitwise", "logical", "is", "less", "greater", "signbit", "imag", "where")
    )
    and not name.endswith("equal")
]


@pytest.mark.filterwarnings("ignore:the loss does not depend")
@pytest.mark.parametrize("name", [*OF_REAL_NUMBERS, *ACTIVATIONS.split()])
def test_gradients_at_infinities_agree(name):
    count = ELEMENTWISE.get(name, 1)
    x = np.transpose([*itertools.product([np.inf, -np.inf, 2], repeat=count)])

    def loss(xp, x):
        return xp.sum(getattr(xp if name in ELEMENTWISE else pa, name)(*xp.unstack(x)))

    expected = gradient(loss, "numpy", x)
    for device in NATIVE:
        assert_close(gradient(loss, device, x), expected, note=device)


def test_the_tape_never_reads_an_array_that_has_changed():
    for size in 2, 1 << 20:
        memory = bytearray(4 * size)
        (scale := np.frombuffer(memory, np.float32))[:] = 2

        def loss(x, scale=scale, memory=memory):
            y = pa.namespace(x).sum(x * scale)
            memory[:4] = bytes(4)
            return y

        try:
            assert pa.value_and_grad(loss)(np.ones(size, np.float32))[1][0] == 2
        except pa.GradientError as error:
            assert size > 2 and "write to a copy" in str(error)

"""Each backend's own autodiff, batching and compilation pass through pools and conv."""

from functools import partial

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

RNG = np.random.default_rng(0)
X = RNG.integers(1, 4, (2, 2, 5, 6)).astype(np.float32)  # full of ties
W = RNG.standard_normal((4, 1, 2, 3), np.float32)
UNEVEN = {"stride": 2, "padding": [(2, 0), (0, 1)], "dilation": (2, 1)}
CASES = {
    "max": ("max_pool", {"window": 3, "stride": 2, "padding": 1}),
    "max uneven": ("max_pool", {"window": 2, **UNEVEN}),
    "avg": ("avg_pool", {"window": 2, "stride": 1, "padding": "same", "count_include_pad": False}),
    "avg uneven": ("avg_pool", {"window": 2, **UNEVEN}),
    "lp": ("lp_pool", {"window": 2, "ceil_mode": True}),
    "adaptive max": ("adaptive_max_pool", {"size": 4}),
    "adaptive avg": ("adaptive_avg_pool", {"size": (3, None), "channels_last": True}),
    "conv": ("conv", {"groups": 2, **UNEVEN}),
}
pytestmark = pytest.mark.parametrize("case", CASES)


def functions(case, device):
    """The operation and its gradient function, of `x` alone."""
    name, options = CASES[case]
    forward, backward = (partial(getattr(pa, name + end), **options) for end in ("", "_grad"))
    if name != "conv":
        return forward, lambda x: backward(2 * forward(x), x)
    w = pa.to_device(W, device)
    return lambda x: forward(x, w), lambda x: backward(2 * forward(x, w), x, w)[0]


def prepared(case, device):
    """Those functions, `x`, and what NumPy's routes give for the sum of squares."""
    return (
        *functions(case, device),
        pa.to_device(X, device),
        [f(X) for f in functions(case, "numpy")],
    )


def test_torch(case):
    f, df, x, expected = prepared(case, "torch:cpu")
    batched = torch.vmap(lambda x: [f(x), df(x)])(x[:, None])
    assert_close([a[:, 0] for a in batched], expected, atol=1e-4)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: [f(x), df(x)], backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), expected, atol=1e-4)
    x.requires_grad_()
    assert_close(torch.autograd.grad((f(x) ** 2).sum(), x)[0], expected[1], atol=1e-4)


def test_jax(case):
    f, df, x, (y, dx) = prepared(case, "jax:cpu:0")
    everything = jax.jit(
        jax.vmap(lambda x: [f(x), df(x), jax.grad(lambda x: (f(x) ** 2).sum())(x)])
    )
    assert_close([a[:, 0] for a in everything(x[:, None])], [y, dx, dx], atol=1e-4)


def test_mlx(case):
    f, _, x, (y, dx) = prepared(case, "mlx")
    assert_close(mx.grad(lambda x: (f(x) ** 2).sum())(x), dx, atol=1e-4)
    assert_close(mx.vmap(f)(x[:, None])[:, 0], y, atol=1e-4)


def test_the_tape(case):
    f, df, x, (_, dx) = prepared(case, "numpy")
    total = pa.value_and_grad(lambda x, f: pa.namespace(x).sum(f(x) ** 2))
    assert_close(total(x, f)[1], dx, atol=1e-4)
    # A gradient function used as a layer.
    _, theirs, tensor, _ = prepared(case, "torch:cpu")
    assert_close(total(x, df)[1], total(tensor, theirs)[1], rtol=1e-4, atol=1e-3)

"""Other people's array-API code, unchanged, with JAX's gradients as the oracle."""

import functools

import array_api_extra as xpx
import jax
import numpy as np
import pytest
from einops import array_api as einops
from scipy import integrate, special, stats

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.gradients import as_loss, inputs

CALLS = {
    "logsumexp": lambda xp, x: special.logsumexp(x, axis=1),
    "softmax": lambda xp, x: special.softmax(x, axis=0),
    "log_softmax": lambda xp, x: special.log_softmax(x, axis=1),
    "skew": lambda xp, x: stats.skew(x, axis=1),
    "kurtosis": lambda xp, x: stats.kurtosis(x, axis=1),
    "zscore": lambda xp, x: stats.zscore(x, axis=1),
    "gmean": lambda xp, x: stats.gmean(x),
    "trapezoid": lambda xp, x: integrate.trapezoid(x, dx=0.5),
    "at": lambda xp, x: xpx.at(xpx.at(x * x)[0, 1:].set(x[1, :3]))[x > 0.6].set(3.0),
    "at, rows": lambda xp, x: xpx.at(x * x)[1:].multiply(x[:1]),
    "at, masked": lambda xp, x: xpx.at(x * x)[x > 0.6].multiply(3.0),
    "pad": lambda xp, x: xpx.pad(x, (1, 2), constant_values=1.0),
    "apply_where": lambda xp, x: xpx.apply_where(x > 0.5, x, xp.log, xp.square),
    "cov": lambda xp, x: xpx.cov(x),
    "kron": lambda xp, x: xpx.kron(x[:2, :2], x),
    "sinc": lambda xp, x: xpx.sinc(x),
    "rearrange": lambda xp, x: einops.rearrange(x, "a (b c) -> c (b a)", b=2),
    "reduce": lambda xp, x: einops.reduce(x, "a (b c) -> b a", "max", b=2),
    "repeat": lambda xp, x: einops.repeat(x, "a b -> b (n a)", n=2),
}
ARRAYS = [x.astype(np.float32) for x in inputs([(3, 4)])]


@functools.cache
def by_jax(name):
    return jax.value_and_grad(as_loss(CALLS[name]))(pa.to_device(ARRAYS, "jax:cpu:0"))


@pytest.mark.parametrize("name", CALLS)
def test_gradients_on_numpy(name):
    assert_close(
        pa.value_and_grad(as_loss(CALLS[name]))(ARRAYS), by_jax(name), rtol=1e-3, atol=1e-4
    )


def test_a_product_at_a_mask_has_a_shape_that_depends_on_values():
    with pytest.raises(pa.TraceError, match=r"xp\.where"):
        pa.compile(as_loss(CALLS["at, masked"]))(ARRAYS)


@pytest.mark.filterwarnings("ignore::portarr.PrecisionWarning")  # `cov` asks for float64
@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu:0", "mlx"])
@pytest.mark.parametrize("name", [name for name in CALLS if name != "at, masked"])
def test_values_and_gradients_inside_compile(name, device):
    compiled = pa.compile(pa.value_and_grad(as_loss(CALLS[name])))
    assert_close(compiled(pa.to_device(ARRAYS, device)), by_jax(name), rtol=1e-3, atol=1e-4)

"""SciPy's own array-API code, compiled and differentiated. `conftest.py` turns that code on."""

import numpy as np
import pytest
from scipy import special, stats
from scipy.spatial.transform import RigidTransform, Rotation

import portarr as pa
from benchmarks import scipy_functions
from benchmarks.scipy_examples import EXAMPLES, X, Y


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx"])
def test_a_p_value_compiles_and_differentiates(device):
    def p_value(x, y):
        return stats.ttest_ind(x, y).pvalue

    x, y = pa.to_device((X, Y), device, dtype="float32")
    p, slopes = pa.compile(pa.value_and_grad(p_value))(x, y)
    differences = [(p_value(X + h, Y) - p_value(X - h, Y)) / 2e-6 for h in 1e-6 * np.eye(len(X))]
    assert pa.device_of(slopes) == pa.device_of(x)
    assert float(p) == pytest.approx(p_value(X, Y), 1e-4)
    np.testing.assert_allclose(pa.to_device(slopes, "numpy"), differences, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["stats.entropy", "special.boxcox", "fft.rfft", "spatial.transform.Rotation.apply"]
)
def test_other_modules(name):
    assert name in scipy_functions.capable()
    for check in (scipy_functions.check_compiled, scipy_functions.check_gradient):
        assert scipy_functions.outcomes(check, "numpy", [name]) == {name: ""}


def test_a_function_that_leaves_the_standard_raises():
    example = EXAMPLES["ndimage.sobel"]
    with pytest.raises(pa.TraceError, match="needs an array's values"):
        pa.compile(lambda arrays: example(arrays))(example.arrays)


def test_a_function_that_torch_takes_for_a_constant_raises():
    x = pa.to_device(X, "torch:cpu")
    with pytest.raises(pa.GradientError, match="bessel_j0, which torch cannot differentiate"):
        pa.value_and_grad(lambda x: (x + special.j0(x)).sum())(x)
    assert pa.value_and_grad(lambda w: (w * special.j0(x)).sum())(x)[1].equal(special.j0(x))


def test_rigid_transforms_differentiate_in_float32():
    # SciPy projects each matrix by u @ vh, and its singular values differ only by rounding.
    def height(q):
        xp = pa.namespace(q)
        ones = xp.ones((len(q), 3), dtype=q.dtype)
        return xp.sum(RigidTransform.from_components(ones, Rotation.from_quat(q)).apply(ones)[:, 2])

    q = np.random.default_rng(0).normal(size=(40, 4))
    steps = 1e-6 * np.eye(q.size).reshape(-1, *q.shape)
    differences = [(height(q + h) - height(q - h)) / 2e-6 for h in steps]
    slopes = pa.compile(pa.value_and_grad(height))(q.astype("float32"))[1]
    np.testing.assert_allclose(slopes.ravel(), differences, atol=1e-4)

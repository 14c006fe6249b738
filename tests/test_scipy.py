"""SciPy's own array-API code, compiled and differentiated. `conftest.py` turns that code on."""

import numpy as np
import pytest
from scipy import stats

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

"""Values against mpmath over each domain, and against SciPy at poles and ends."""

import numpy as np
import pytest
import scipy.special

import portarr as pa
from benchmarks.special_accuracy import CASES, DTYPES, error, sampled

ENDS = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 3, 200, -200.5, 1e30, -1e30, np.inf, -np.inf, np.nan]
OF_ONE = """gammaln gamma digamma psi erf erfc erfcx erfinv erfcinv ndtr log_ndtr ndtri expit
    log_expit logit entr i0 i0e i1 i1e"""
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name} {case.where}")
def test_errors_are_within_their_bounds(case, dtype):
    assert error(case, sampled(case, dtype, 48), "numpy", compiled=True) <= case.bound


@pytest.mark.parametrize("name", ["gamma", "digamma", "log_ndtr", "logit", "rel_entr"])
def test_xla_keeps_the_digits_that_are_made_up_for(name):
    case = next(case for case in CASES if case.name == name)
    assert error(case, sampled(case, "float32", 200), "jax:cpu:0", compiled=True) <= case.bound


def agrees(name, *args):
    expected = getattr(scipy.special, name)(*args)
    found = pa.compile(getattr(pa.special, name))(*args)
    np.testing.assert_allclose(found, expected, rtol=1e-13, atol=1e-300)


@pytest.mark.parametrize("name", OF_ONE.split())
def test_poles_and_ends_are_scipys(name):
    agrees(name, np.array(ENDS))


@pytest.mark.parametrize("name", ["xlogy", "xlog1py", "rel_entr"])
def test_poles_and_ends_of_two_arguments_are_scipys(name):
    agrees(name, *(x.ravel() for x in np.meshgrid(ENDS, ENDS)))


@pytest.mark.parametrize("name", ["betaln", "beta"])
def test_the_beta_function_at_poles_and_ends(name):
    a, b = np.array(
        [
            *[(0, 1), (0, 0), (-2, 0.5), (-3, 2), (-3, 3), (-3, 4), (-2.5, 0.5), (-2.5, -0.5)],
            *[(-2.5, 4), (-2.5, 1), (-0.3, -1.4), (2, np.inf), (-2.5, np.inf), (-np.inf, 2)],
            *[(np.nan, 2), (np.nan, -0.5)],
        ]
    ).T
    agrees(name, a.copy(), b.copy())
    agrees(name, b.copy(), a.copy())


def test_polygamma_takes_an_order_or_an_array_of_them():
    x = np.array([0.3, 7.0, 1e5, -1.3, -6.8, 0.0, -2.0, np.inf, np.nan])
    orders = np.array([[0], [1], [2], [19]])
    expected = scipy.special.polygamma(orders, x)
    np.testing.assert_allclose(pa.special.polygamma(orders, x), expected, rtol=1e-13)
    np.testing.assert_allclose(pa.special.polygamma(2, x), expected[2], rtol=1e-13)
    assert np.isnan(pa.special.polygamma(np.array([[-1.0], [0.5], [np.nan], [-2]]), x)).all()


def test_small_factorials_are_exact():
    assert pa.special.gamma(np.arange(1, 17)).tolist() == [1, *np.cumprod(np.arange(1, 16))]

"""The incomplete gamma and beta functions and their distributions, against mpmath and SciPy."""

import functools
import itertools
import math

import mpmath
import numpy as np
import pytest
import scipy.special

import portarr as pa

COUNTS = {"gammainc": 2, "gammaincc": 2, "chdtr": 2, "chdtrc": 2, "stdtr": 2}
COUNTS |= {"betainc": 3, "fdtr": 3, "fdtrc": 3}


def exact_beta(a, b, x):
    return mpmath.betainc(a, b, 0, x, regularized=True)


def exact_t(df, t):
    if t * t < 1:
        return 0.5 + t * mpmath.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df) / (
            mpmath.sqrt(df) * mpmath.beta(0.5, df / 2)
        )
    beyond = exact_beta(df / 2, 0.5, df / (df + t * t)) / 2
    return beyond if t < 0 else 1 - beyond


EXACT = {
    "gammainc": lambda a, x: mpmath.gammainc(a, 0, x, regularized=True),
    "gammaincc": lambda a, x: mpmath.gammainc(a, x, mpmath.inf, regularized=True),
    "betainc": exact_beta,
    "stdtr": exact_t,
    "fdtrc": lambda m, n, x: exact_beta(n / 2, m / 2, n / (n + m * x)),
}

# Each side of each change of method, the mean itself, and tails.
GAMMAS = [(1e-6, 0.99), (1e-6, 2.01), (0.3, 1e-20), (1.0, 1.0), (1.99, 1.99), (3.0, 60.0)]
GAMMAS += [(4.9, 4.8), (7.9, 7.8), (7.9, 7.9), (8.0, 4.01), (8.0, 8.0), (8.0, 12.0), (300, 190)]
BETAS = [(1e-6, 2e-6, 0.5), (40, 1e-5, 0.97), (0.01, 3000, 7e-4), (0.5, 0.5, 0.149), (2, 3, 1e-14)]
BETAS += [(7.9, 7.9, 0.5), (8, 8, 0.5), (8.1, 9.6, 0.235), (30, 12, 0.3), (200, 300, 0.45)]
POINTS = {
    "gammainc": GAMMAS,
    "gammaincc": GAMMAS,
    "betainc": BETAS,
    "stdtr": [(1e-3, -5), (1, -1e25), (3, 0), (3, 1e-9), (4.5, 2), (30, -40), (200, -2.01)],
    "fdtrc": [(1e-3, 5, 1), (3, 1, 1e37), (2, 7, 0.1), (20, 30, 1), (5, 200, 40), (40, 3, 0.9)],
}


def columns(rows, dtype):
    """The arguments, which float32 holds exactly."""
    return [np.array(column, np.float32).astype(dtype) for column in zip(*rows, strict=True)]


def exact(name, args, positions=()):
    orders = [positions.count(i) for i in range(len(args))]
    with mpmath.workdps(30):
        rows = [[mpmath.mpf(float(x)) for x in row] for row in zip(*args, strict=True)]
        return [float(mpmath.diff(EXACT[name], row, orders)) for row in rows]


def derivative(f, position):
    def differentiated(*args):
        def total(x):
            return f(*args[:position], x, *args[position + 1 :]).sum()

        return pa.value_and_grad(total)(args[position])[1]

    return differentiated


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize("name", EXACT)
def test_values_are_mpmaths(name, dtype, error):
    args = columns(POINTS[name], dtype)
    y = getattr(pa.special, name)(*args)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, exact(name, args), rtol=error, atol=1e-37)


@pytest.mark.parametrize("name", COUNTS)
def test_values_are_scipys_throughout(name):
    random, size = np.random.default_rng(0), 20_000
    a, b = 10 ** random.uniform(-3, 3.5, (2, size))
    chance = np.where(random.random(size) < 0.5, random.random(size), 1e-30 ** random.random(size))
    x = np.where(random.random(size) < 0.5, a * random.lognormal(0, 0.4, size), -np.log(chance))
    args = {"stdtr": (a, -x), "betainc": (a, b, x / (x + b))}.get(name)
    args = args or ((a, b, x / a) if COUNTS[name] == 3 else (a, x))
    expected = getattr(scipy.special, name)(*args)
    np.testing.assert_allclose(getattr(pa.special, name)(*args), expected, rtol=2e-11, atol=1e-200)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-12)])
def test_large_parameters_lose_no_digits(dtype, error):
    # With whole parameters the beta's tail is a binomial one, and the gamma's is a Poisson one.
    a, b, x, mean = columns([(1e6, 3e6 + 1, 0.2485, 993_000)], dtype)

    def summed(log_first, ratio):
        factors = (ratio(k) for k in range(10**6, 10**6 + 6000))
        return float(mpmath.exp(log_first) * (1 + sum(itertools.accumulate(factors, mpmath.fmul))))

    with mpmath.workdps(30):
        k, n, p, rate = 10**6, 4 * 10**6, mpmath.mpf(float(x[0])), mpmath.mpf(993_000)
        first = mpmath.log(mpmath.binomial(n, k) * p**k * (1 - p) ** (n - k))
        binomial = summed(first, lambda j: (n - j) * p / ((j + 1) * (1 - p)))
        poisson = summed(
            k * mpmath.log(rate) - rate - mpmath.loggamma(k + 1), lambda j: rate / (j + 1)
        )
    np.testing.assert_allclose(pa.special.betainc(a, b, x), binomial, rtol=error)
    np.testing.assert_allclose(pa.special.gammainc(a, mean), poisson, rtol=error)


@pytest.mark.parametrize("name", COUNTS)
def test_ends_and_invalid_arguments_are_scipys(name):
    parameters = [-1, 0, 0.5, 2, 50, math.inf, math.nan]
    variables = [-math.inf, -1, 0, 0.25, 1, 1e300, math.inf, math.nan]
    rows = itertools.product(*[parameters] * (COUNTS[name] - 1), variables)
    args = [*np.array([*rows]).T.copy()]
    expected = getattr(scipy.special, name)(*args)
    if name == "stdtr":  # SciPy squares t, which overflows
        args, expected = [x[args[1] != 1e300] for x in args], expected[args[1] != 1e300]
    np.testing.assert_allclose(getattr(pa.special, name)(*args), expected, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize(
    ("name", "positions"),
    [
        *[("gammaincc", positions) for positions in [(0,), (1,), (0, 0), (0, 1), (1, 1)]],
        *[("betainc", positions) for positions in [(1,), (2,), (1, 2)]],
        *[("stdtr", positions) for positions in [(0,), (1,), (0, 1)]],
        ("fdtrc", (2,)),
    ],
    ids=str,
)
def test_derivatives_are_mpmaths(name, positions):
    args = columns([row for row in POINTS[name] if abs(row[-1]) < 1e20], "float64")
    f = functools.reduce(derivative, positions, getattr(pa.special, name))
    np.testing.assert_allclose(f(*args), exact(name, args, positions), rtol=1e-9, atol=1e-40)


def test_densities_at_the_ends():
    a, zeros = np.array([0.5, 1, 2, 3]), np.zeros(4)
    density = derivative(pa.special.gammaincc, 1)
    assert density(a, zeros).tolist() == [-math.inf, -1, 0, 0]
    assert derivative(density, 1)(a, zeros)[1:].tolist() == [1, -1, 0]
    assert density(a, zeros + math.inf).tolist() == [0] * 4
    density = derivative(pa.special.betainc, 2)
    assert density(a, zeros + 3, zeros).tolist() == [math.inf, 3, 0, 0]
    assert density(zeros + 3, a, zeros + 1).tolist() == [math.inf, 3, 0, 0]


def test_slopes_in_parameters_are_finite_unless_the_value_is_nan():
    sizes = [1e-100, 1e-6, 1, 8, 1e8, 1e100]
    a, x = np.array([*itertools.product([-1, *sizes], [0, 1e-300, *sizes, math.inf])]).T.copy()
    assert np.array_equal(np.isfinite(derivative(pa.special.gammaincc, 0)(a, x)), a > 0)
    rows = itertools.product([-1, *sizes], sizes, [0, 1e-300, 0.5, 1 - 1e-16, 1])
    a, b, x = np.array([*rows]).T.copy()
    assert np.array_equal(np.isfinite(derivative(pa.special.betainc, 1)(a, b, x)), a > 0)

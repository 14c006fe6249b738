"""The elementwise functions of host kernels: their errors against mpmath, and C's special cases."""

import itertools
import math

import ml_dtypes
import mpmath
import numpy as np
import pytest

import portarr as pa
from portarr_ext.host.llvm import jit
from portarr_ext.host.runtime import frames

COUNT = 192


def spread(rng, dtype, count, low=None, high=None):
    """Positive numbers whose logarithms are even, by default over all that the dtype holds."""
    limits = np.finfo(dtype)
    ends = np.log2([low or limits.smallest_subnormal, high or limits.max / 2], dtype=float)
    return np.exp2(rng.uniform(*ends, count))


def anywhere(rng, dtype, count):
    sizes = [spread(rng, dtype, count), spread(rng, dtype, count, 1e-3, 1e3), rng.random(count) * 3]
    return np.concatenate(sizes) * rng.choice([-1, 1], 3 * count)


def angles(rng, dtype, count):
    near_zeros = np.rint(spread(rng, dtype, count, 1, 2.0 ** np.finfo(dtype).nmant)) * (np.pi / 2)
    return [np.concatenate([anywhere(rng, dtype, count), near_zeros, [1e22]])]


def exponents(rng, dtype, count):
    reach = np.log(float(np.finfo(dtype).max)) + 0.69
    return [np.concatenate([rng.uniform(-reach, reach, count), rng.normal(0, 1, count)])]


def within_one(rng, dtype, count):
    sizes = [rng.random(count), spread(rng, dtype, count, high=1), 1 - rng.random(count) ** 20]
    return [np.concatenate(sizes) * rng.choice([-1, 1], 3 * count)]


def positive(rng, dtype, count):
    return [np.abs(anywhere(rng, dtype, count))]


def bases_and_powers(rng, dtype, count):
    """Results over the whole range, so that a base near 1 has a huge power."""
    near_one = 1 + spread(rng, dtype, count, 4 * np.finfo(dtype).eps, 0.5) * rng.normal(0, 0.3)
    x = np.concatenate([*positive(rng, dtype, count), near_one]).astype(dtype).astype(float)
    x = np.where(x == 1, 2, x)
    return [x, np.log(spread(rng, dtype, x.size)) / np.log(x)]


def pairs(rng, dtype, count):
    x = anywhere(rng, dtype, count)
    return [np.tile(x, 2), np.concatenate([anywhere(rng, dtype, count), x * rng.uniform(-2, 2)])]


def one(rng, dtype, count):
    return [anywhere(rng, dtype, count)]


# For each function, where it is tried and its most error in units of the last place.
CASES = {
    **dict.fromkeys(["sin", "cos", "tan"], (angles, 2)),
    **dict.fromkeys(["asin", "acos", "atanh"], (within_one, 2)),
    **dict.fromkeys(["atan", "asinh"], (one, 2)),
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh"], (exponents, 2)),
    "tanh": (exponents, 2.5),
    **dict.fromkeys(["log", "log2", "log10"], (positive, 2)),
    "log1p": (lambda *how: [np.concatenate([*positive(*how), *within_one(*how)])], 2),
    "acosh": (lambda *how: [1 + positive(*how)[0]], 2),
    **dict.fromkeys(["atan2", "hypot"], (pairs, 2)),
    "pow": (bases_and_powers, 1.5),
}
EXACT = {"pow": mpmath.power, "log2": lambda x: mpmath.log(x, 2)}


def in_kernel(name, *args):
    f = pa.compile(lambda *xs: getattr(pa.namespace(*xs), name)(*xs))
    assert [node.primitive.name for node in f.program(*args).nodes] == ["host_kernels"]
    return f(*args)


def worst_error(name, dtype, count=COUNT):
    """The largest error in units of the last place, with the arguments that have it."""
    args = [x.astype(dtype) for x in CASES[name][0](np.random.default_rng(0), dtype, count)]
    limits, errors = np.finfo(dtype), []
    with mpmath.workprec(100):
        for y, *xs in zip(*(x.tolist() for x in (in_kernel(name, *args), *args)), strict=True):
            exact = (EXACT.get(name) or getattr(mpmath, name))(*xs)
            if abs(exact) > float(limits.max):
                assert y == math.copysign(math.inf, exact), xs
                continue
            exponent = math.frexp(max(abs(exact), float(limits.tiny)))[1] - 1
            error = abs(y - exact) / mpmath.ldexp(float(limits.eps), exponent)
            errors.append((math.inf if y != y else float(error), xs))
    return max(errors)


def edges(dtype):
    limits = ml_dtypes.finfo(dtype)
    sizes = [
        0,
        limits.smallest_subnormal,
        limits.tiny,
        0.5,
        1,
        2,
        2.5,
        3,
        1 / float(limits.eps) + 1,
    ]
    sizes = np.array([*sizes, limits.max, math.inf], dtype)
    return np.concatenate([sizes, -sizes, np.array([math.nan], dtype)])


def assert_same(found, expected, places=0):
    """Zeros, infinities and NaN are the same, signs and all, and other numbers nearly."""
    limits = ml_dtypes.finfo(expected.dtype)
    assert found.dtype == expected.dtype
    found, expected = found.astype(float), expected.astype(float)
    slack = places * float(limits.eps), min(places, 1) * float(limits.smallest_subnormal)
    np.testing.assert_allclose(found, expected, *slack)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


def check(name, dtype):
    error, where = worst_error(name, dtype)
    assert error <= CASES[name][1], where
    args = [edges(dtype)]
    if name in ("atan2", "hypot", "pow"):
        args = [x.ravel() for x in np.meshgrid(*args, *args)]
    args = [np.resize(x, 1024) for x in args]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(x.astype(float) for x in args)).astype(dtype)
    assert_same(in_kernel(name, *args), expected, 3)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CASES)
def test_errors_and_special_cases(name, dtype):
    check(name, dtype)


@pytest.fixture
def unfused(monkeypatch):
    """Kernels are compiled for this CPU without its fused multiply-add."""
    if not jit.cpu().x86:
        pytest.skip("every other CPU has that instruction")
    plain = jit.cpu()._replace(name="x86-64", features="+64bit,+sse2")
    monkeypatch.setattr(jit, "cpu", lambda: plain)
    compiler = jit._Compiler()
    monkeypatch.setattr(jit, "_compiler", lambda: compiler)
    monkeypatch.setattr(frames, "_kernel", frames._kernel.__wrapped__)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exact_products_need_no_fused_instruction(unfused, dtype):
    check("sin", dtype)
    check("pow", dtype)
    test_what_is_exact("remainder", dtype)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(["remainder", "floor_divide", "nextafter"], ["float32", "float64"]),
        *(("nextafter", dtype) for dtype in (np.float16, ml_dtypes.bfloat16)),
    ],
)
def test_what_is_exact(name, dtype):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        a, b = (x.astype(dtype) for x in pairs(rng, np.promote_types(dtype, "float32"), COUNT))
        multiples = (b * rng.integers(1, 1000, b.size)).astype(dtype)
        grid = [x.ravel() for x in np.meshgrid(edges(dtype), edges(dtype))]
        a, b = np.concatenate([a, multiples, grid[0]]), np.concatenate([b, b, grid[1]])
        expected = np.where((a == b) & (name == "nextafter"), b, getattr(np, name)(a, b))
    assert_same(in_kernel(name, a, b), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(dtype):
    whole = [
        (x, y) for x in range(-40, 41) for y in range(54) if abs(x**y) < 2 << np.finfo(dtype).nmant
    ]
    x, y = np.array(whole, dtype).T
    assert in_kernel("pow", x, y).tolist() == [x**y for x, y in whole]
    counts = np.arange(11, dtype=dtype)
    assert in_kernel("log10", 10**counts).tolist() == counts.tolist()
    assert in_kernel("log2", 2 ** (-13 * counts)).tolist() == (-13 * counts).tolist()


@pytest.mark.parametrize("power", [-0.5, 1.5, -1.5, 6, -7, 12.0])
def test_powers_that_are_spelt_out(power):
    x = np.concatenate([anywhere(np.random.default_rng(0), "float32", COUNT), edges("float32")])
    x = x.astype(np.float32)
    with np.errstate(all="ignore"):
        expected = np.power(x.astype(float), np.full(x.shape, power)).astype(np.float32)
    assert_same(pa.compile(lambda x: x**power)(x), expected, 2)


def test_a_result_does_not_depend_on_its_neighbours():
    x = np.random.default_rng(0).uniform(-100, 100, 1024).astype(np.float32)
    mixed = np.where(np.arange(x.size) % 3, x, np.float32(1e30))
    kept = mixed == x
    np.testing.assert_array_equal(in_kernel("sin", mixed)[kept], in_kernel("sin", x)[kept])


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_powers_of_integers_wrap(dtype):
    rng = np.random.default_rng(0)
    x, y = rng.integers(-9, 9, 5001).astype(dtype), rng.integers(0, 127, 5001).astype(dtype)
    np.testing.assert_array_equal(in_kernel("pow", x, y), x**y)


def test_a_negative_power_of_an_integer_raises():
    x = np.arange(5)
    for f in (lambda x: x ** (x - 1), lambda x: x**-1):
        with pytest.raises(ValueError, match="a power of 0 or more"):
            pa.compile(f)(x)

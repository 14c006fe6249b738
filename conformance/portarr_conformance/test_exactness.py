"""A compiler may change the last bits of a float or the sign of a zero, and nothing else."""

import itertools

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def on(device, *arrays, dtype="float32"):
    return pa.to_device([np.asarray(x, dtype) for x in arrays], device)


def test_scattered_rows_keep_their_own_sums(device):
    def f(x, index):
        return pa.scatter(x, index, x / pa.namespace(x).sum(x, axis=1, keepdims=True))

    args = *on(device, [[1, 3], [2, 2]]), *on(device, [0, 1], dtype="int32")
    assert_close(pa.compile(f)(*args), [[0.25, 0.75], [0.5, 0.5]])


def test_a_broadcast_index_counts_each_time(device):
    def f(x, one, index):
        return pa.scatter(x, pa.namespace(x).broadcast_to(index, (5,)), one, reduce="sum")

    args = *on(device, np.zeros(3), 1), *on(device, 1, dtype="int32")
    assert_close([f(*args), pa.compile(f)(*args)], [[0, 5, 0]] * 2)


def test_the_gradient_of_a_normalised_embedding(device):
    rng = np.random.default_rng(0)
    table, w, ids = rng.normal(size=(50, 64)), rng.normal(size=(12, 64)), rng.integers(9, size=12)

    def loss(table, ids, w):
        return pa.namespace(w).sum(pa.rms_norm(pa.embedding(table, ids), eps=0) * w)

    x, expected = table[ids], np.zeros_like(table)
    size = np.sqrt((x * x).mean(1, keepdims=True))
    np.add.at(expected, ids, w / size - x * (x * w).mean(1, keepdims=True) / size**3)
    args = *on(device, table), *on(device, ids, dtype="int32"), *on(device, w)
    assert_close(pa.compile(pa.value_and_grad(loss))(*args)[1], expected, rtol=1e-4, atol=1e-5)


def test_the_gradients_of_rows_that_are_sorted_or_reflected(device):
    def loss(x):
        xp = pa.namespace(x)
        rows = pa.softmax(xp.sort(x)), pa.rms_norm(pa.pad(x, [(2, 2), (0, 0)], mode="reflect"))
        return xp.sum(xp.sin(xp.concat(rows) * 3))

    x, dx = np.random.default_rng(0).normal(size=(2, 8, 8))
    found = pa.to_device(pa.compile(pa.value_and_grad(loss))(*on(device, x))[1], "numpy")
    assert_close(np.sum(found * dx), (loss(x + 1e-6 * dx) - loss(x - 1e-6 * dx)) / 2e-6, rtol=1e-3)


OF_FUSED_INDEXING = [
    test_scattered_rows_keep_their_own_sums,
    test_a_broadcast_index_counts_each_time,
    test_the_gradient_of_a_normalised_embedding,
    test_the_gradients_of_rows_that_are_sorted_or_reflected,
]


def test_a_winner_equals_itself(device):
    def loss(params, index):
        (a, b, c, d), xp = params, pa.namespace(index)
        v = a * b + c * d
        return xp.sum(pa.scatter(xp.broadcast_to(v, (5,)), index, v, reduce="max"))

    args = on(device, [-0.5], [0.4], [1.3], [0.9]), *on(device, [0], dtype="int32")
    assert_close(pa.compile(pa.value_and_grad(loss))(*args)[1], [[2.0], [-2.5], [4.5], [6.5]])


@pytest.mark.parametrize(
    "largest",
    [
        lambda xp, v: xp.max(v),
        lambda xp, v: -xp.min(-v),
        lambda xp, v: xp.linalg.vector_norm(v, ord=xp.inf),
        lambda xp, v: xp.sum(pa.max_pool(v[None, None, :], 4)),
        lambda xp, v: xp.sum(pa.scatter(v[:1] * 0, xp.zeros(4, dtype=xp.int32), v, reduce="max")),
    ],
)
def test_the_gradient_of_the_largest_sum_of_products(device, largest):
    f = pa.compile(pa.value_and_grad(lambda a, b, c, d: largest(pa.namespace(a), a * b + c * d)))
    for a, b, c, d in np.random.default_rng(0).random((20, 4, 4)):
        expected = b * (np.arange(4) == np.argmax(a * b + c * d))
        assert_close(f(*on(device, a, b, c, d))[1], expected)


def _of_integers(xp, a, b):
    return {
        "sums wrap": (a + 1 > a, a - b > 0, xp.maximum(a + b, a), a - -(2**31)),
        "products wrap": (a * 2 // 2, a * a >= 0, a**2 < 0),
        "the lowest stays negative": (xp.abs(a) < 0, -a == a, xp.sign(-a) + 1),
        "division": (a // b, a % b),
        "narrow": xp.astype(xp.astype(a, xp.int8) + 100, xp.int32),
        "a constant that no float32 holds": (a & 1) + 16_777_217,
    }


def _of_floats(xp, a, b):
    return {
        "quotients": (xp.floor(a / 41), xp.floor(a / b[:1]), a / b / b),
        "sums round": (a + 1e10) - 1e10,
        "overflow": (xp.log(xp.exp(a * 10)), xp.sqrt(a * a), xp.exp(a * 3) * xp.exp(-b * 3)),
        "0 times infinity": (xp.astype(a > 0, a.dtype) * b, a * 0.0 + 1, a - a + 1),
        "NaN": (xp.maximum(a, b) * 2, xp.minimum(a, b) * 2, xp.where(a != a, 1.0, b)),
        "constants": (xp.where(a > 0, xp.inf, b) + 1, xp.where(a > 0, xp.nan, b) + 1),
        "powers": (a**-0.5, a**-1, a**0),
        "extremes": (xp.max(a), xp.min(a), xp.max(a[-9000:]), xp.argmax(a)),
    }


def _all_pairs(values, dtype):
    """Repeated until a backend would give the work to its own compiler."""
    pairs = np.array([*itertools.product(values, repeat=2)], dtype)
    return [*np.tile(pairs.T, 100_000 // len(pairs))]


def test_integers_in_a_large_program(device):
    a, b = _all_pairs([0, 1, -1, 7, -7, 2**31 - 1, -(2**31)], "int32")
    f = pa.compile(lambda a, b: _of_integers(pa.namespace(a), a, b))
    assert_close(f(*pa.to_device([a, b], device)), _of_integers(np, a, b), rtol=0, atol=0)


def test_special_values_in_a_large_program(device):
    a, b = _all_pairs([41, 0, -0.0, 1, -1, 0.5, 1e30, np.inf, -np.inf, np.nan], "float32")
    expected = _of_floats(np, a, b)
    f = pa.compile(lambda a, b: _of_floats(pa.namespace(a), a, b))
    assert_close(f(*pa.to_device([a, b], device)), expected)


def test_a_fused_function_is_as_exact(device):
    f = pa.fuse(lambda xp, a, b: (xp.floor(a / 41), xp.log(xp.exp(a * 10)), b**-0.5))
    expected = [1, 2], [np.inf, np.inf], [0, np.inf]
    assert_close(f(*on(device, [41, 82], [-np.inf, -0.0])), expected)


def test_a_quotient_is_exact_under_a_gradient(device):
    f = pa.compile(lambda x: pa.namespace(x).sum(x * pa.namespace(x).floor(x / 41)))
    assert_close(pa.value_and_grad(f)(*on(device, [41, 82])), (205.0, [1, 2]))


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_integer_division_by_zero_gives_zero(device, run):
    def f(a, b):
        xp = pa.namespace(a)
        return xp.floor_divide(a, b), xp.remainder(a, b)

    found = run(f)(*on(device, [7, -7, -(2**31), -7], [0, 0, -1, 2], dtype="int32"))
    assert_close(found, ([0, 0, -(2**31), -4], [0, 0, 0, 1]))


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_one_nan_among_thousands_is_the_maximum(device, run):
    x = np.where(np.arange(9000) == 4321, np.nan, 1)
    f = run(lambda x: (pa.namespace(x).max(x), pa.namespace(x).min(x)))
    assert np.isnan(pa.to_device(f(*on(device, x)), "numpy")).all()
    for size in 2, 9000:
        pooled = run(lambda x, size=size: pa.max_pool(x, size))(*on(device, x[None, None]))
        assert_close(pooled, x.reshape(1, 1, -1, size).max(-1))


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("norm", [pa.layer_norm, pa.rms_norm, lambda x: pa.group_norm(x, 1)])
def test_a_norm_that_overflows_gives_no_zeros(device, run, norm):
    y = pa.to_device(run(norm)(*on(device, [[1e20, -1e20]])), "numpy")
    assert np.isnan(y).all() or np.allclose(y, [1, -1])


@pytest.mark.parametrize("training", [False, True], ids=["group_norm", "batch_norm_train"])
def test_a_half_precision_norms_gradient_cancels_in_float32(device, training):
    if "float16" not in device.dtypes:
        pytest.skip("the device has no float16")

    def loss(x, weights):
        xp = pa.namespace(x)
        if training:
            y = pa.batch_norm_train(x.T, xp.zeros_like(x[0, :1]), xp.ones_like(x[0, :1]), eps=1)[0]
        else:
            y = pa.group_norm(x, 1, eps=1)
        return xp.sum(xp.reshape(y, (-1,)) * weights)

    # y is (-1, 1) / sqrt(2), so only the weights' difference counts: its slope is 2**-2.5.
    x, weights = pa.to_device((np.float16([[-1, 1]]), np.float16([1000, 1001])), device)
    gradient = pa.to_device(pa.compile(pa.value_and_grad(loss))(x, weights)[1], "numpy")
    assert np.allclose(gradient, [[-(2**-2.5), 2**-2.5]], atol=1e-3)


def test_a_vector_times_a_matrix_that_is_made_of_it(device):
    def f(v):
        return (3 * v) @ pa.namespace(v).broadcast_to(v, (2, 65)).T

    assert_close(pa.compile(f)(*on(device, np.arange(65.0))), [3 * 89440] * 2)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: pa.batch_norm(x, w, w, w, w),
        lambda x, w: pa.batch_norm_train(x, w, w, w, w)[0],
        lambda x, w: pa.group_norm(x, 2, w, w),
        lambda x, w: pa.layer_norm(x, w, w),
        pa.rms_norm,
    ],
)
def test_the_gradient_of_a_norm_whose_weights_are_strided(device, norm):
    x, wide = on(device, np.cos(np.arange(30.0)).reshape(5, 6), np.arange(1.0, 13))
    gradient = pa.value_and_grad(lambda x, w: pa.namespace(x).sum(norm(x, w) * x[:1, :]))
    assert_close(gradient(x, wide[::2]), gradient(x, *on(device, np.arange(1.0, 13, 2))), atol=1e-4)

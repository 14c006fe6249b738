"""Quantiles, `interp`, scans, dynamic slices and `grid_sample` against NumPy, torch and JAX."""

import functools
import itertools

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr_conformance import assert_close

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def agrees_with_torch(ours, theirs, *arrays):
    """Values and gradients, on the tape and by torch's autograd."""
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = theirs(*leaves)
    dy = normal(*y.shape)
    expected = y, list(torch.autograd.grad(y, leaves, torch.tensor(dy), materialize_grads=True))
    for device in "numpy", "torch":
        found, pullback = pa.vjp(lambda xs: ours(*xs), pa.to_device(list(arrays), device))
        assert_close((found, pullback(pa.to_device(dy, device))), expected, note=device)


@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), (2, 1), ()])
@pytest.mark.parametrize("keepdims", [False, True])
def test_quantiles_are_numpys(axis, keepdims):
    x = normal(4, 5, 6).round(1)[::-1, :, ::2]
    x.flags.writeable = False
    assert_close(pa.median(x, axis, keepdims=keepdims), np.median(x, axis, keepdims=keepdims))
    for q in 0, 0.3, np.float64(1), [0.9, 0.1], np.array(0.7), np.array([[0, 0.45], [1, 0.5]]):
        expected = np.quantile(x, q, axis, keepdims=keepdims)
        assert_close(pa.quantile(x, q, axis, keepdims=keepdims), expected, check_dtype=True)


def test_the_gradient_of_quantiles_is_torchs_and_for_ties_jaxs():
    x, q = normal(3, 40), np.array([0.01, 0.3, 0.5, 0.98, 1])
    agrees_with_torch(lambda x, q: pa.quantile(x, q, 1), lambda x, q: x.quantile(q, 1), x, q)
    tied = np.float32(x.round())
    expected = jax.jit(jax.grad(lambda x: jax.numpy.median(x, 1).sum()))(tied)
    for x in tied, torch.tensor(tied):
        assert_close(pa.value_and_grad(lambda x: pa.median(x, 1).sum())(x)[1], expected)


def test_quantiles_at_the_edges():
    assert_close(pa.median(np.zeros((2, 0)), 1), [NAN, NAN])
    assert pa.quantile(np.zeros((0, 3)), [0.5], 1).shape == (1, 0)
    assert pa.quantile(np.zeros(3), []).shape == (0,)
    assert pa.median(np.array(3.0)) == 3
    assert pa.median(np.int8([127, -128, 126, 127])) == 126.5
    assert pa.median(np.float32([3e38, 3e38, -3e38, -3e38])) == 0
    assert_close(pa.median(np.float16([6e4, 6e4])), np.float16(6e4), check_dtype=True)
    assert (pa.quantile(np.full(7, 0.1), np.linspace(0, 1, 101)) == 0.1).all()
    assert_close(pa.quantile(np.array([INF, 1, 2]), [0.5, 0.75, 1]), [2, INF, INF])


def test_the_last_quantile_of_more_elements_than_float32_counts():
    x = np.zeros(2**24 + 2, np.float32)
    x[0] = 1
    assert pa.quantile(x, np.array(1, np.float32)) == 1


@pytest.mark.parametrize(
    ("xs", "ys"),
    [
        ([-1, 0, 0.5, 2], [3, -1, 2, 5]),
        ([0, 0, 1, 1, 1, 2, 2], [1, 2, 3, 4, 5, 6, 7]),
        ([-1, 0, 1, 2], [-INF, 1, NAN, 2]),
        ([-1, 0, 1, 2], [INF, INF, -INF, 0]),
        ([-INF, 0, 1, INF], [1, 2, 3, 4]),
        ([0, 1], [1, 2]),
        ([1], [7]),
    ],
)
def test_interp_is_numpys(xs, ys):
    x, xs, ys = np.array([-INF, *np.arange(-2, 3, 0.25), INF]), np.float64(xs), np.float64(ys)
    with np.errstate(invalid="ignore" if np.isinf(ys).sum() > 1 else "raise"):
        assert_close(pa.interp(x.reshape(2, 11), xs, ys), np.interp(x.reshape(2, 11), xs, ys))
        assert_close(pa.interp(0.3, xs, ys), np.interp(0.3, xs, ys))


def test_the_gradient_of_interp_is_jaxs():
    arrays = [np.float32(x) for x in (np.arange(-2, 3, 0.25), [-1, 0, 0, 0.5, 2], normal(5))]
    expected = jax.jit(jax.grad(lambda xs: (jax.numpy.interp(*xs) ** 2).sum()))(arrays)
    assert_close(pa.value_and_grad(lambda xs: (pa.interp(*xs) ** 2).sum())(arrays)[1], expected)


def test_interp_keeps_the_digits_of_integer_places():
    times = torch.tensor([1_700_000_000, 1_700_000_004])
    found = pa.interp(times + 1, times, torch.tensor([0.0, 8.0]))
    assert_close(found, np.float32([2, 8]), check_dtype=True)


def test_bincount_is_numpys():
    ids, weights = np.random.default_rng(0).integers(0, 7, 900).astype(np.uint8), normal(900)
    assert_close(pa.bincount(ids, length=9), np.bincount(ids, minlength=9), check_dtype=True)
    for given in weights, weights > 0, np.full(900, 100, np.int8):
        assert_close(pa.bincount(ids, given, length=9), np.bincount(ids, given, minlength=9))
    assert pa.bincount(ids[:0], length=2).tolist() == [0, 0]


def test_wrong_ids_that_cannot_be_read_give_no_plausible_count():
    counts = jax.jit(functools.partial(pa.bincount, length=2))(np.int32([5, -1, 1, 1, 1]))
    assert counts.tolist() == [2**31 - 1] * 2


@pytest.mark.parametrize("length", [1, 2, 3, 4, 7, 22])
def test_running_functions_are_torchs(length):
    x = normal(2, length, 3).round()
    for ours, theirs in [
        (pa.cumulative_max, lambda x: x.cummax(1)[0]),
        (pa.cumulative_min, lambda x: x.cummin(1)[0]),
        (pa.cumulative_logsumexp, lambda x: x.logcumsumexp(1)),
    ]:
        agrees_with_torch(functools.partial(ours, axis=-2), theirs, x)


def test_running_functions_at_the_edges():
    x = np.array([[-INF, -INF, 1e308, -1e3, INF, INF, NAN, 0], [-1e3, 1e3, 0, NAN, INF, 0, 0, 0]])
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.accumulate(x, 1)
    assert_close(pa.cumulative_logsumexp(x, axis=1), expected)
    assert_close(pa.cumulative_min(x, axis=1), np.minimum.accumulate(x, 1))
    assert pa.cumulative_max(x[:, :0], axis=1).shape == (2, 0)
    assert not np.shares_memory(pa.cumulative_max(x[:1], axis=0), x)
    assert pa.cumulative_max(np.uint64([2**63 + 1, 2**63]), axis=0).tolist() == [2**63 + 1] * 2
    many = pa.cumulative_logsumexp(np.zeros(5000, np.float16), axis=0)
    assert_close(many, np.log(np.arange(1, 5001)).astype(np.float16), check_dtype=True)


def then(a, b):
    """One affine map after another, which is associative but does not commute."""
    return {"w": b["w"] @ a["w"], "rest": [b["w"] @ a["rest"][0] + b["rest"][0], None]}


@pytest.mark.parametrize("reverse", [False, True])
def test_associative_scan_is_jaxs(reverse):
    maps = {
        "w": np.float32(normal(2, 11, 3, 3) / 2),
        "rest": [np.float32(normal(2, 11, 3, 1)), None],
    }
    theirs = functools.partial(jax.lax.associative_scan, then, axis=1, reverse=reverse)
    ours = functools.partial(pa.associative_scan, then, axis=1, reverse=reverse)
    assert_close(ours(maps), jax.jit(theirs)(maps))


def test_associative_scan_has_logarithmic_depth_and_linear_work():
    for length in [*range(20), 1000]:
        sizes = []

        def add(a, b, sizes=sizes):
            sizes.append(len(a))
            return a + b

        assert_close(pa.associative_scan(add, np.arange(length)), np.arange(length).cumsum())
        assert len(sizes) <= 2 * length.bit_length() and sum(sizes) <= 2 * length and all(sizes)


def test_associative_scan_parts_tied_arrays():
    x = np.arange(1, 5)
    found = pa.associative_scan(lambda a, b: (a[0] + b[0], a[1] * b[1]), (x, x))
    assert_close(found, (x.cumsum(), x.cumprod()))


@pytest.mark.parametrize("kind", [int, np.array, lambda start: np.array(start, np.int8)])
def test_dynamic_slices_fit_or_raise(kind):
    x = normal(2, 4)
    for start, size in itertools.product(range(-6, 7), [0, 1, 3, 4]):
        values, first = normal(2, size), start + 4 * (start < 0)
        read = functools.partial(pa.dynamic_slice, x, kind(start), size, axis=-1)
        write = functools.partial(pa.dynamic_update_slice, x, values, kind(start), axis=1)
        if 0 <= first <= 4 - size:
            assert_close(read(), x[:, first : first + size])
            assert_close(write(), np.concat([x[:, :first], values, x[:, first + size :]], axis=1))
        else:
            for call in read, write:
                with pytest.raises(IndexError, match="start"):
                    call()
    assert_close(x, normal(2, 4))


def test_one_program_serves_every_start():
    x, starts = np.arange(6.0), np.array([0, 4, -3])
    windows = pa.compile(pa.vmap(lambda x, start: pa.dynamic_slice(x, start, 2), (None, 0)))
    assert windows(x, starts).tolist() == [[0, 1], [4, 5], [3, 4]]
    with pytest.raises(IndexError, match="dynamic_slice"):
        windows(x, starts + 1)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_is_torchs(mode, padding, corners):
    ours = functools.partial(pa.grid_sample, mode=mode, padding=padding, align_corners=corners)

    def theirs(x, grid):
        return F.grid_sample(x, grid, mode if mode == "nearest" else f"bi{mode}", padding, corners)

    for space in [(4, 5), (1, 3), (2, 3, 4)][: 2 if mode == "cubic" else 3]:
        grid = 2 * normal(2, *[6] * len(space), len(space))
        grid[0] = (grid[0] * 2).round() / 4  # on elements, halfway between them, and on edges
        agrees_with_torch(ours, theirs, normal(2, 3, *space), grid)


def test_grid_sample_reads_nothing_outside_and_takes_empty_arrays():
    x = np.float16([[[INF, 1, 2]]])
    found = pa.grid_sample(x, np.float16([[[-2], [0.5]]]), align_corners=False)
    assert_close(found, np.float16([[[0, 1.75]]]), check_dtype=True)
    assert pa.grid_sample(x[:0], np.zeros((0, 4, 1))).shape == (0, 1, 4)
    assert pa.grid_sample(x, np.zeros((1, 0, 1))).shape == (1, 1, 0)


X, IDS = np.zeros((2, 3)), np.array([0, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pa.median([1, 2]), "median: x"),
        (lambda: pa.median(X, (0, -2)), "names an axis twice"),
        (lambda: pa.median(X + 1j), "x is complex128"),
        (lambda: pa.quantile(X, 50), "from 0 to 1.*got 50"),
        (lambda: pa.quantile(X, np.array([NAN])), "from 0 to 1"),
        (lambda: pa.quantile(X, "half"), "q must be a real number"),
        (lambda: pa.interp(X, X[0], X[0, :2]), "one length"),
        (lambda: pa.interp(X, -IDS, IDS), "xs must not decrease"),
        (lambda: pa.interp([0.5], IDS, IDS), "x must be a real number"),
        (lambda: pa.bincount(IDS, length=2), "holds the id 2"),
        (lambda: pa.bincount(-IDS, length=3), "holds the id -2"),
        (lambda: pa.bincount(IDS, X[0], length=3), "weights the same shape"),
        (lambda: pa.bincount(X[0], length=3), "ids is float64"),
        (lambda: pa.cumulative_max(X, axis=2), "no axis 2"),
        (lambda: pa.dynamic_slice(X, 0, 3), "3 slices are more than axis 0 holds"),
        (lambda: pa.dynamic_slice(X, IDS, 1), "start must be an int or a 0-d array"),
        (lambda: pa.dynamic_slice(X, 0.0, 1), "start must be an int or a 0-d array"),
        (lambda: pa.dynamic_update_slice(X, X[:, :2], 0), "except along axis 0"),
        (lambda: pa.dynamic_update_slice(IDS, X[0, :1], 0), "cannot hold values of float64"),
        (lambda: pa.associative_scan(np.add, [1, 2]), "got no array"),
        (lambda: pa.associative_scan(np.add, [X, X.T]), "2 at '0' and 3 at '1'"),
        (lambda: pa.associative_scan(lambda a, b: a[0], X), r"returned float64\[3\]"),
        (lambda: pa.associative_scan(lambda a, b: a / b, IDS), "got int64.*returned float64"),
        (lambda: pa.associative_scan(lambda a, b: None, X), "returned NoneType"),
        (lambda: pa.grid_sample(X[None], X[None]), r"grid \(batch, \*points"),
        (lambda: pa.grid_sample(X[None], X[None], mode="bilinear"), "mode must be 'linear'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((pa.ArgumentError, pa.ArgumentTypeError), match=message):
        call()


def test_only_some_arguments_may_be_mapped_by_mlx():
    x, q = np.float32(normal(3, 4)), np.float32([0.2, 0.5])
    found = mx.vmap(lambda row: pa.quantile(row, mx.array(q)))(mx.array(x))
    assert_close(found, np.quantile(x, q, 1).T)
    found = mx.vmap(lambda row: pa.interp(row, mx.array(q), mx.array(-q)))(mx.array(x))
    assert_close(found, np.interp(x, q, -q))


@pytest.mark.parametrize(
    "name",
    [
        "bitwise_and",
        "bitwise_or",
        "bitwise_xor",
        "logical_xor",
        "not_equal",
        "hypot",
        "nextafter",
        "floor_divide",
    ],
)
def test_mlx_may_map_either_operand_alone(name):
    a, b = (np.float32(normal(*shape)) for shape in [(4, 3), (3,)])
    a, b = (a > 0, b > 0) if name.startswith(("bitwise", "logical")) else (a, b)
    ours, theirs = getattr(pa.namespace(mx.array(a)), name), getattr(np, name)
    assert_close(mx.vmap(ours, (0, None))(mx.array(a), mx.array(b)), theirs(a, b))
    assert_close(mx.vmap(ours, (None, 0))(mx.array(b), mx.array(a)), theirs(b, a))


def test_interp_tells_timestamps_apart_without_float64():
    jax = pytest.importorskip("jax")
    now = 1_700_000_000
    xs = np.int32([-(2**31), -(2**31), now, now + 4, now + 4, now + 7])
    x = np.int32([-(2**31), -7, *range(now - 1, now + 9), 2**31 - 1])
    ys = np.float32([9, 1, 0, 4, 5, 8])
    with jax.enable_x64(False):
        at, *points = pa.to_device((x, xs, ys), "jax:cpu:0")
        found, one = jax.jit(lambda at: (pa.interp(at, *points), pa.interp(now + 1, *points)))(at)
    np.testing.assert_allclose(found, np.interp(x, xs, ys), atol=1e-6)
    assert one == 1

"""What pools and conv accept, and what they say when they do not."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close, each_route

X = np.random.default_rng(0).standard_normal((2, 2, 5, 6), np.float32)
W = X[:, :, :2, :2].copy()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pa.max_pool(X[0, 0], 2), ValueError, r"max_pool.*1 to 3 spatial.*\(5, 6\)"),
        (lambda: pa.max_pool(X[..., :0], 1, padding=1), ValueError, "none empty"),
        (lambda: pa.max_pool(X, 2.0), TypeError, "window takes ints"),
        (lambda: pa.max_pool(X, True), TypeError, "window takes ints"),
        (lambda: pa.max_pool(X, 2, padding=-1), ValueError, "padding must be at least 0"),
        (lambda: pa.max_pool(X, 2, padding="full"), ValueError, "'same' or 'valid'"),
        (lambda: pa.max_pool(X, 2, padding=[(1, 1, 1), 0]), ValueError, r"\(before, after\)"),
        (lambda: pa.max_pool(X, 3, dilation=3, ceil_mode=True), ValueError, "spans 7"),
        (lambda: pa.max_pool(X.tolist(), 2), TypeError, "max_pool: x"),
        (lambda: pa.max_pool(X * 1j, 2), TypeError, "complex64"),
        (lambda: pa.max_pool(np.ma.array(X), 2), TypeError, "masked"),
        (lambda: pa.avg_pool(X.astype(int), 2), TypeError, "int64.*float"),
        (lambda: pa.max_pool(X, 2, ceil_mode="no"), TypeError, "ceil_mode must be True or"),
        (lambda: pa.avg_pool(X, 2, count_include_pad="no"), TypeError, "pad must be True or"),
        (lambda: pa.conv(X, W, channels_last="first"), TypeError, "last must be True or"),
        (lambda: pa.conv(X.astype("u8"), W.astype("i8")), TypeError, "no integer dtype"),
        (lambda: pa.lp_pool(X, 2, p=0), ValueError, "p must"),
        (lambda: pa.lp_pool(X, 2, p="2"), TypeError, "p must"),
        (lambda: pa.adaptive_avg_pool(X, 0), ValueError, "size must be at least 1"),
        (lambda: pa.avg_pool_grad(X, X, 2), ValueError, r"dy.*\(2, 2, 2, 3\)"),
        (lambda: pa.conv(X, W[0]), ValueError, r"w of shape \(2, 2, 2\)"),
        (lambda: pa.conv(X, W, W[0]), ValueError, r"bias must have shape \(2,\)"),
        (lambda: pa.conv(X, W, groups=0), ValueError, "groups must be at least 1"),
        (lambda: pa.conv(X, W, stride=None), TypeError, "stride takes ints"),
        (lambda: pa.conv(X, W, channels_last=True), ValueError, "6 channels last"),
        (lambda: pa.conv_grad(X, X, W), ValueError, r"dy.*\(2, 2, 4, 5\)"),
        (lambda: pa.conv(X, pa.to_device(W, "array_api_strict")), ValueError, "to_device"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words) as caught:
        call()
    assert isinstance(caught.value, pa.PortarrError)


def test_sizes_may_be_lists_arrays_and_numpy_integers():
    untidy = pa.max_pool(X, [2, 3], stride=np.int8(2), padding=np.array([[0, 1], [1, 1]]))
    assert_close(untidy, pa.max_pool(X, (2, 3), stride=2, padding=((0, 1), 1)))
    assert pa.lp_pool(X, 2, p=np.float64(4)).dtype == np.float32


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_torch_convolves_the_integers_that_it_cannot_add(dtype):
    top = np.iinfo(dtype).max
    arrays = [np.array(a, dtype) for a in ([[[top, 2, 3]]], [[[1, 1]]], [1])]
    found = pa.conv(*pa.to_device(arrays, "torch:cpu"))
    assert_close(found, np.array([[[2, 6]]], dtype), check_dtype=True)


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        unaligned,
        np.asfortranarray,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 1 else x,
    ],
)
def test_untidy_memory(disguise):
    x, w = np.tile(X, (1, 9, 1, 1)), np.tile(W, (1, 9, 1, 1))
    pooled, filtered = pa.max_pool(x, 2), pa.conv(x, w)
    for function, *args in [
        (pa.max_pool, x, 2),
        (pa.max_pool_grad, pooled, x, 2),
        (pa.avg_pool_grad, pooled, x, 2),
        (pa.conv, x, w, w[:, 0, 0, 0]),
        (pa.conv_grad, filtered, x, w),
    ]:
        for route in each_route(function, "numpy"):
            result = function(*pa.fmap(disguise, args))
            assert_close(result, function(*args), atol=1e-4, check_dtype=True, note=route)


@pytest.mark.parametrize("pool", [pa.max_pool, pa.avg_pool])
def test_a_window_of_one_returns_new_memory(pool):
    for _ in each_route(pool, "numpy"):
        assert not np.shares_memory(pool(X, 1), X)


@pytest.mark.parametrize("stride", [np.array(2.0), np.float64(2), np.True_])
def test_a_numpy_stride_that_is_no_integer_is_named(stride):
    with pytest.raises(pa.ArgumentTypeError, match="stride takes ints"):
        pa.max_pool(np.ones((1, 1, 4)), 2, stride=stride)

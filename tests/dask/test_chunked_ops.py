"""However arrays are chunked, results stay lazy and chunked, and equal those of whole arrays.

The kit checks the whole arrays' results against plain loops.
"""

import itertools

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import portarr as pa
from portarr.dispatch.op import built_in
from portarr_conformance import assert_close


def chunked(rng, x, empty):
    """`x` cut at random places; some chunks are thinner than a window, and some are empty."""
    cuts = [np.sort(rng.integers(0, n + 1, rng.integers(4))) for n in x.shape]
    borders = [[0, *c, n] for c, n in zip(cuts, x.shape, strict=True)]
    sizes = [np.diff(b if empty else np.unique(b)).tolist() for b in borders]
    return da.from_array(x, chunks=tuple(map(tuple, sizes)))


@pytest.fixture
def agrees(lazily, monkeypatch):
    # Compiling a kernel for each rank and layout would take minutes, and the cluster's tests show
    # that chunks run them. The geometry of the borders is the same for every route.
    pa.matmul(np.ones((1, 1)), np.ones((1, 1)))
    for operation in built_in.values():
        monkeypatch.setitem(operation.candidates, "numpy", [])

    def agrees(rng, f, *hosts, empty=True, **options):
        expected = f(*hosts, **options)
        arrays = [chunked(rng, x, empty) for x in hosts]
        result = lazily(f, *arrays, **options)
        note = f"{f.__name__} {options} {[x.chunks for x in arrays]}"
        lazy = pa.leaves(result)
        for y in lazy:
            blocks, shapes = dask.compute(*y.to_delayed().flat), itertools.product(*y.chunks)
            assert [(b.shape, b.dtype) for b in blocks] == [(s, y.dtype) for s in shapes], note
        assert_close(result, expected, check_dtype=True, note=note)
        return np.asarray(expected) if len(lazy) == 1 else expected

    return agrees


def geometry(rng):
    rank = int(rng.choice([1, 1, 2, 2, 3]))
    window, stride, dilation = rng.integers(1, [[4], [5], [3]], (3, rank)).tolist()
    space = [(k - 1) * d + int(rng.integers(1, 9)) for k, d in zip(window, dilation, strict=True)]
    last = bool(rng.integers(2))
    options = {"stride": stride, "dilation": dilation, "channels_last": last}
    return ((2, *space, 4) if last else (2, 4, *space)), window, options


@pytest.mark.parametrize("seed", range(18))
def test_windows_cross_uneven_chunk_borders(agrees, seed):
    rng = np.random.default_rng(seed)
    shape, window, options = geometry(rng)
    name = ["max_pool", "avg_pool", "lp_pool"][seed % 3]
    options |= {"window": window, "ceil_mode": bool(rng.integers(2))}
    options["padding"] = [tuple(rng.integers(0, k // 2 + 1, 2).tolist()) for k in window]
    if name == "avg_pool":
        options["count_include_pad"] = bool(rng.integers(2))
    x = rng.integers(-3, 4, shape).astype(np.float32)  # so that maxima tie across borders
    if name == "max_pool":
        x.flat[rng.integers(x.size)] = np.nan
    y = agrees(rng, getattr(pa, name), x, **options)
    agrees(rng, getattr(pa, f"{name}_grad"), rng.random(y.shape, np.float32), x, **options)


@pytest.mark.parametrize("name", ["adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize(
    ("space", "size"),
    [((10, 7), (4, 3)), ((5,), 9), ((150,), 60), ((101,), 40), ((6, 8), (3, 2)), ((9, 9), 1)],
)
def test_adaptive_windows_cross_them_too(agrees, name, space, size):
    rng = np.random.default_rng(space)
    x = rng.random((1, 2, *space))
    y = agrees(rng, getattr(pa, name), x, size=size)
    agrees(rng, getattr(pa, f"{name}_grad"), rng.random(y.shape), x, size=size)


@pytest.mark.parametrize("seed", range(10))
def test_conv_crosses_them_with_any_padding(agrees, seed):
    rng = np.random.default_rng(seed)
    shape, window, options = geometry(rng)
    options |= {"padding": rng.integers(0, 7, (len(window), 2)).tolist(), "groups": 1 + seed % 2}
    x, w = rng.normal(size=shape), rng.normal(size=(6, 4 // options["groups"], *window))
    y = agrees(rng, pa.conv, x, w, *[rng.normal(size=6)] * (seed < 5), **options)
    agrees(rng, pa.conv_grad, rng.normal(size=y.shape), x, w, **options)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_products_sum_over_chunks(agrees, dtype):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-9, 9, s).astype(dtype) for s in [(2, 1, 5, 7), (3, 7, 4), (5, 1)])
    agrees(rng, pa.matmul, a, b)
    agrees(rng, pa.matmul, a[0, 0, 0], b)
    agrees(rng, pa.batched_matmul, a, b, c, alpha=2, beta=-3)
    agrees(rng, pa.linear, b, a[0, 0, :, :4], c[:, 0])


def test_half_precision_is_rounded_once_across_chunks():
    ones = da.from_array(np.float16([2048] + [1] * 8), chunks=1)
    assert pa.matmul(ones, da.ones_like(ones)).compute() == 2056


def test_network_operations(agrees):
    rng = np.random.default_rng(1)
    x, ids = rng.normal(size=(3, 5, 6)), rng.integers(0, 5, (3, 5))
    for f in (pa.relu, pa.gelu, pa.softmax, pa.log_softmax, pa.layer_norm):
        agrees(rng, f, x)
    agrees(rng, pa.attention, x, x + 1, x - 1, causal=True, empty=False)
    q, k = rng.normal(size=(4, 3, 2)), rng.normal(size=(2, 3, 2))
    agrees(rng, pa.attention, q, k, k, empty=False)
    agrees(rng, pa.embedding, x[0], ids)
    agrees(rng, pa.cross_entropy, x, ids, empty=False)


def test_take_along_axis(agrees):
    def take(x, ids):
        return pa.namespace(x).take_along_axis(x, ids, axis=-2)

    rng = np.random.default_rng(2)
    agrees(rng, take, rng.random((4, 5, 3)), rng.integers(0, 5, (4, 7, 1)), empty=False)


def test_a_bad_id_raises_when_it_is_computed(lazily):
    y = lazily(pa.embedding, da.ones((3, 2)), da.from_array(np.array([0, -1]), chunks=1))
    with pytest.raises(pa.ArgumentError, match="-1"):
        y.compute()


@pytest.mark.parametrize(("chunk", "most"), [((16, -1), 6), ((80, 80), 2.5 * 12)])
def test_a_pool_holds_a_few_strips_or_two_rows_of_squares(chunk, most):
    x = da.random.default_rng(0).random((1, 1, 960, 960), chunks=(1, 1, *chunk))
    held = []

    def count(key, result, graph, state, worker):
        held.append(sum(getattr(part, "nbytes", 0) for part in state["cache"].values()))

    with Callback(posttask=count):
        pa.max_pool(x, 3, stride=2, padding=1).sum().compute(scheduler="sync")
    assert 1 <= max(held) / x.blocks[0, 0, 0, 0].nbytes <= most


def test_huge_arrays_stay_in_chunks(lazily):
    x = da.ones((2, 3, 40_000, 40_000), chunks=(1, 3, 4000, 4001), dtype=np.float32)
    w = da.ones((3, 3, 3, 3), dtype=np.float32)
    y = lazily(pa.max_pool, x, 3, stride=1, padding=1)
    for result in (
        y,
        lazily(pa.max_pool_grad, y, x, 3, stride=1, padding=1),
        lazily(pa.conv, x, w, padding="same"),
        lazily(pa.conv_grad, y, x, w, padding="same")[0],
        lazily(pa.adaptive_avg_pool, x, 30_000),
        lazily(pa.similar, x),
    ):
        assert result.numblocks == x.numblocks
    assert lazily(pa.matmul, x, da.ones((40_000, 9), chunks=(4001, 9))).numblocks == (2, 1, 10, 1)


def test_a_global_pool_needs_no_whole_plane():
    x = da.ones((1, 1, 8, 8), chunks=4)
    assert pa.explain(pa.adaptive_avg_pool, x, 1).kind == "native"
    x[0, 0, 5, 5] = np.nan
    assert_close(pa.adaptive_max_pool(x, 1), [[[[np.nan]]]])


def test_similar_keeps_the_chunks_of_axes_that_keep_their_size(lazily):
    x = da.ones((5, 7), chunks=((2, 3), (1, 6)))
    assert lazily(pa.similar, x, dtype="int8").chunks == x.chunks
    assert lazily(pa.similar, x, (4, 9, 7)).chunks == ((4,), (9,), (1, 6))
    assert lazily(pa.similar, x, (5, 2)).chunks == ((2, 3), (2,))
    assert_close(lazily(pa.similar, x, 7, fill=2), [2] * 7)


def test_casts_keep_chunks_and_load_restores_them(lazily, tmp_path):
    x = da.arange(5.0, chunks=((2, 3),))
    assert lazily(pa.to_device, x, "dask", dtype="float32").chunks == x.chunks
    pa.save(tmp_path / "x.safetensors", {"x": x})
    loaded = pa.load(tmp_path / "x.safetensors", like={"x": x})["x"]
    assert loaded.chunks == x.chunks
    assert_close(loaded, x)


def test_unknown_chunk_sizes_get_a_remedy():
    x = da.ones((4, 1, 4), chunks=2)
    x = x[x[:, 0, 0] > 0]
    assert_close(pa.similar(x, fill=2), np.full((4, 1, 4), 2))
    for f in (lambda x: pa.matmul(x, da.ones(4)), lambda x: pa.max_pool(x, 2)):
        with pytest.raises(pa.PortarrError, match="compute_chunk_sizes"):
            f(x)


def test_masked_chunks_are_not_silently_unmasked():
    with pytest.raises(pa.DeviceError, match="MaskedArray"):
        pa.to_device(da.ma.masked_less(da.arange(3), 1), "numpy")

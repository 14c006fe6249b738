"""Products whose weights are kept in few bits, and unpacked as they are read."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.checks import normal
from portarr_ext.host.runtime import script, threads
from portarr_ext.lowering.fed import with_fed_products

OUT, IN, GROUPS = 1024, 512, 16


def codes(*shape, dtype=np.uint8):
    size = np.dtype(dtype).itemsize
    raw = np.random.default_rng(0).integers(0, 256, (*shape[:-1], shape[-1] * size), np.uint8)
    return raw.view(dtype)


def floats(xp, q):
    return xp.astype(q, xp.float32)


def by_group(xp, whole, scale):
    return xp.reshape(xp.reshape(floats(xp, whole) - 8, (OUT, GROUPS, -1)) * scale, (OUT, IN))


def by_row(xp, q, scale):
    return floats(xp, q) * scale


def by_column(xp, q, scale):
    return (floats(xp, q) * scale).T


def with_repeated_scales(xp, q, scale):
    return floats(xp, q) * xp.repeat(floats(xp, scale), IN // GROUPS, axis=1)


def halves(xp, q, scale):
    return by_group(xp, xp.concat([q & 15, q >> 4], axis=-1), scale)


def halves_scaled_first(xp, q, scale):
    parts = [(floats(xp, part) - 8) * scale for part in (q % 16, q // 16)]
    return xp.reshape(xp.concat(parts, axis=-1), (OUT, IN))


def neighbours(xp, q, scale):
    return by_group(xp, xp.stack([q & 15, q >> 4], axis=-1), scale)


def words(xp, q, scale):
    return by_group(xp, (q[..., None] >> 4 * xp.arange(8, dtype=xp.int32)) & 15, scale)


def words_by_column(xp, q, scale):
    whole = (q[:, None, :] >> xp.arange(0, 32, 4, dtype=xp.int32)[:, None]) & 15
    return xp.reshape(xp.reshape(floats(xp, whole), (GROUPS, -1, OUT)) * scale, (IN, OUT)).T


SPELLINGS = {
    by_row: (codes(OUT, IN, dtype=np.int8), normal(OUT, 1)),
    by_column: (codes(IN, OUT, dtype=np.int8), normal(OUT)),
    with_repeated_scales: (codes(OUT, IN, dtype=np.int8), normal(OUT, GROUPS).astype(np.float16)),
    halves: (codes(OUT, GROUPS, 16), normal(OUT, GROUPS, 1)),
    halves_scaled_first: (codes(OUT, GROUPS, 16), normal(OUT, GROUPS, 1)),
    neighbours: (codes(OUT, IN // 2), normal(OUT, GROUPS, 1)),
    words: (codes(OUT, IN // 8, dtype=np.int32), normal(OUT, GROUPS, 1)),
    words_by_column: (codes(IN // 8, OUT, dtype=np.int32), normal(GROUPS, 1, OUT)),
}


@threads.alone()
def held(f, *args):
    """A first call's result, and the most memory that it takes on one thread."""
    pa.compile(f)(*args)  # kernels are compiled
    script.release()
    tracemalloc.start()
    try:
        return pa.compile(f)(*args), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_near(y, exact, tolerance=1e-5):
    assert_close(y, exact, rtol=0, atol=tolerance * np.abs(exact).max())


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("unpack", SPELLINGS)
def test_no_spelling_makes_a_copy(unpack, rows):
    x, (q, scale) = normal(rows, IN), SPELLINGS[unpack]
    y, most = held(lambda x, *w: pa.linear(x, unpack(pa.namespace(x), *w)), x, q, scale)
    assert_near(y, x.astype(float) @ unpack(np, q, scale).T)
    assert most < 3 * OUT * IN  # a copy takes 4, and a region may reserve a megabyte of scratch


@pytest.mark.parametrize("rows", [1, 9])
def test_small_weights_that_are_closed_over_are_not_expanded_to_constants(rows):
    layers = [(np.roll(codes(128, 4, 16), i), normal(128, 4, 1) / 50) for i in range(40)]

    def f(x):
        xp = pa.namespace(x)
        for q, scale in ((xp.asarray(q), scale) for q, scale in layers):
            whole = floats(xp, xp.concat([q & 15, q >> 4], axis=-1)) - 8
            x = pa.linear(x, xp.reshape(whole * scale, (128, 128)))
        return x

    x, compiled = normal(rows, 128), pa.compile(f)
    assert_near(compiled(x), f(x.astype(float)))
    (kernels,) = compiled.program(x).nodes
    kept = sum(x.nbytes for x in kernels.primitive.inside.constants.values())
    assert kept == sum(q.nbytes + scale.nbytes for q, scale in layers)


def test_layers_and_their_gradients_make_no_copy_of_weights_that_were_unpacked_first():
    def loss(x, layers):
        xp = pa.namespace(x)
        for w in [by_row(xp, *layer) for layer in layers]:
            x = pa.silu(pa.linear(x, w)) + x
        return xp.sum(x)

    def gradient(x, layers):
        return pa.value_and_grad(loss)(x, layers)[1]

    x = normal(6, IN)
    layers = [(np.roll(codes(IN, IN, dtype=np.int8), i), normal(IN, 1) / 2000) for i in range(9)]
    y, most = held(gradient, x, layers)
    assert_near(y, gradient(x.astype(float), layers))
    assert most < 4 * IN * IN


@pytest.mark.parametrize("rows", [1, 9])
def test_a_loop_over_stacked_weights_makes_no_copy(rows):
    def f(x, q, scale):
        def layer(x, w):
            return pa.linear(x, by_row(pa.namespace(x), *w)), None

        return pa.scan(layer, x, (q, scale))[0]

    x, q, scale = normal(rows, IN), codes(3, IN, IN, dtype=np.int8), normal(3, IN, 1)
    y, most = held(f, x, q, scale)
    assert_near(y, np.linalg.multi_dot([x.astype(float), *(q * scale).mT]))
    assert most < 2 * IN * IN


@pytest.mark.parametrize("seed", range(10))
def test_any_sizes_sides_and_precision(seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float32, np.float64, ml_dtypes.bfloat16][seed % 3]
    rows, out, half = [1, 3, 7, 20][seed % 4], rng.integers(33, 70), rng.choice([3, 8, 21, 200])
    q, scale = codes(2, out, 3, half)[:, ::-1], normal(out, 3, 1).astype(dtype)
    x = normal(2, rows, 6 * half).astype(dtype)

    def weights(xp, q, scale):
        whole = xp.stack([q & 15, q >> 4], axis=int(seed < 5) - 2)
        return xp.reshape(
            xp.astype(xp.reshape(whole, (2, out, 3, -1)), scale.dtype) * scale, (2, out, -1)
        )

    def f(x, q, scale):
        w = weights(pa.namespace(x), q, scale)
        return (w @ x.mT).mT if seed % 5 < 2 else x @ w.mT

    exact = x.astype(float) @ weights(np, q, scale).astype(float).mT
    assert_near(pa.compile(f)(x, q, scale), exact, [1e-5, 1e-13, 1e-2][seed % 3])


def test_a_few_rows_of_bytes_are_widened_and_leave_the_weights_to_the_tile():
    def f(pixels, w):
        return floats(pa.namespace(w), pixels) / 255 @ w

    pixels, w, compiled = codes(2, IN * 2), normal(IN * 2, 64), pa.compile(f)
    assert_near(compiled(pixels, w), pixels / 255 @ w)
    (kernels,) = compiled.program(pixels, w).nodes
    inside = kernels.primitive.inside
    assert with_fed_products(inside).nodes == inside.nodes


def test_a_product_may_read_a_step_of_its_other_operand():
    def f(x, q):
        whole = floats(pa.namespace(x), q)
        return (whole * x) @ whole.T, (whole + x) @ (whole + x).T

    x, q = normal(64), codes(40, 64, dtype=np.int8)
    for y, exact in zip(pa.compile(f)(x, q), f(x.astype(float), q), strict=True):
        assert_near(y, exact)

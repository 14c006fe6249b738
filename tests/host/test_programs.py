"""Seeded programs of views, reductions, products and loops: as host kernels, and by NumPy."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

SIZES = [1, 2, 3, 4, 6, 8, 12, 16, 17, 32, 40]


def _like(xp, b, shape):
    """Elements of `b` in another shape."""
    flat, size = xp.reshape(b, (-1,)), int(np.prod(shape))
    copies = -(-size // flat.shape[0])
    return xp.reshape(xp.reshape(xp.broadcast_to(flat, (copies, *flat.shape)), (-1,))[:size], shape)


def _sliced(r, xp, a, b):
    return a[tuple(slice(r.integers(n), None, r.choice([1, 1, 2, -1])) for n in a.shape)]


def _reshaped(r, xp, a, b):
    size = int(np.prod(a.shape))
    first = r.choice([n for n in range(1, 41) if not size % n])
    second = r.choice([n for n in range(1, 41) if not size // first % n])
    return xp.reshape(a, (first, second, -1))


def _reduced(r, xp, a, b):
    axes = tuple(r.choice(3, r.integers(1, 4), replace=False).tolist())
    y = [xp.mean, xp.max, xp.min][r.integers(3)](a, axis=axes, keepdims=True)
    return a - y if r.integers(3) else y


def _broadcast(r, xp, a, b):
    return xp.tanh(a) + _like(xp, b, [n if r.integers(2) else 1 for n in a.shape])


def _outer(r, xp, a, b):
    """What was computed with a reduction, repeated as often as that reduced."""
    axis = int(r.integers(3))
    y = a - xp.mean(a, axis=axis, keepdims=True)
    y = y if r.integers(2) else xp.max(y, axis=axis, keepdims=True)
    return xp.mean(xp.tanh(y[..., None] * _like(xp, b, [a.shape[axis]])), axis=int(r.integers(4)))


def _product(r, xp, a, b):
    shape = r.choice([1, a.shape[0]]), a.shape[2], r.choice(SIZES)
    w = _like(xp, b, shape) if r.integers(2) else _like(xp, b, shape[::-1]).transpose(2, 1, 0)
    return xp.tanh(a @ w / a.shape[2] + _like(xp, a, shape[2:]))


def _index(r, xp, a):
    axis = int(r.integers(3))
    return axis, xp.asarray(r.integers(a.shape[axis], size=r.choice(SIZES[:7])))


def _taken(r, xp, a, b):
    axis, index = _index(r, xp, a)
    return xp.take(a, index, axis=axis)


def _scattered(r, xp, a, b):
    axis, index = _index(r, xp, a)
    values = _like(xp, b, (*a.shape[:axis], index.shape[0], *a.shape[axis + 1 :]))
    return pa.scatter(a, index, values, axis=axis, reduce=["set", "sum", "max"][r.integers(3)])


def _written(r, xp, a, b):
    c, key = a + 1, tuple(slice(r.integers(n), None, r.choice([1, 2])) for n in a.shape)
    c[key] = _like(xp, b, c[key].shape)
    return c


def _scanned(r, xp, a, b):
    def step(carry, x):
        u, v, same = carry
        return (v, xp.tanh(u + x * same - xp.mean(v)), same), (u * x, x)

    first = a[0], _like(xp, b, a.shape[1:]), a[-1] / 2
    (u, v, _), (ys, xs) = pa.scan(step, first, a, reverse=bool(r.integers(2)))
    return ys + u - v * xs


def _nested(r, xp, a, b):
    def row(total, x):
        last, ys = pa.scan(lambda c, v: (c / 2 + v, c), x[0], x)
        return total + xp.mean(last), ys * total

    return xp.tanh(pa.scan(row, xp.mean(b), a)[1])


def _looped(r, xp, a, b):
    limit, bound = int(r.integers(4)), [None, 2][r.integers(2)]
    first = xp.zeros((), dtype=xp.int32), a, a / 2

    def body(c):
        return c[0] + 1, xp.tanh(c[2][::-1] + a), c[1] * 0.5

    _, u, v = pa.while_loop(lambda c: c[0] < limit, body, first, max_steps=bound)
    return u + v


def _branched(r, xp, a, b):
    return pa.cond(xp.sum(b) > 0.1234, lambda x: x, lambda x: xp.exp(-x * x)[:, ::-1], a * 0.5)


STEPS = [
    *(_sliced, _reshaped, _reduced, _reduced, _broadcast, _broadcast, _product, _product),
    *(_outer, _taken, _scattered, _written, _scanned, _nested, _looped, _branched),
    lambda r, xp, a, b: xp.permute_dims(a, tuple(r.permutation(3).tolist())),
    lambda r, xp, a, b: xp.permute_dims(a, tuple(r.permutation(3).tolist())),
    lambda r, xp, a, b: xp.concat([a, a[::-1] * 0.5], axis=int(r.integers(3))),
    lambda r, xp, a, b: a * xp.tanh(_like(xp, b, a.shape)),
    lambda r, xp, a, b: xp.where(xp.arange(a.shape[2]) % 3 == 0, a, 0.5),
    lambda r, xp, a, b: pa.softmax(a, int(r.integers(3))),
    lambda r, xp, a, b: xp.cumulative_sum(a, axis=1) / a.shape[1],
]


def program(seed):
    def f(*values):
        xp, values, r = pa.namespace(*values), list(values), np.random.default_rng(seed)
        for _ in range(12):
            a, b = (values[-i] for i in r.integers(1, 4, 2))
            values.append(STEPS[r.integers(len(STEPS))](r, xp, a, b))
        return values[5::3]

    return f


def inputs(seed):
    r = np.random.default_rng(seed)
    a, b, c = (r.normal(size=r.choice(SIZES, 3)) for _ in range(3))
    return a, b.T, c[::-1, :, ::2]


@pytest.mark.parametrize("seed", range(24))
def test_a_program_gives_what_numpy_does(seed):
    f, arrays = program(seed), inputs(seed)
    expected, before = f(*arrays), [x.copy() for x in arrays]
    assert_close(pa.compile(f)(*arrays), expected, rtol=1e-9, atol=1e-9)
    assert_close(list(arrays), before, rtol=0, atol=0)


PAD_MODES = "constant", "reflect", "edge", "wrap"


def check_pads(device, mode, seeds):
    """Of a computed, transposed array, by widths that may be more than its lengths."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        x = rng.integers(-9, 9, rng.integers(1, 20, 1 + seed % 4), np.int32)
        x = x.astype(rng.choice(["float32", "float16", "int8"]))
        order, widths = (*rng.permutation(x.ndim).tolist(),), rng.choice([0, 1, 7], (x.ndim, 2))
        widths, value = widths.tolist(), 3 * (mode == "constant")

        def f(x, order=order, widths=widths, value=value):
            y = pa.namespace(x).permute_dims(x + x, order)
            return pa.pad(y, widths, mode=mode, value=value) - 1, pa.pad(x, widths, mode=mode)

        options = {"constant_values": value} if value else {}
        first = np.pad((x + x).transpose(order), widths, mode, **options) - 1
        found = pa.compile(f)(pa.to_device(x, device))
        assert_close(found, (first, np.pad(x, widths, mode)), rtol=0, atol=0, check_dtype=True)


@pytest.mark.parametrize("mode", PAD_MODES)
def test_seeded_pads(mode):
    check_pads("numpy", mode, range(16))

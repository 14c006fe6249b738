"""Seeded random programs, compiled on each backend, against NumPy in float64."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close


def _written(xp, a, b):
    c = a + 0
    c[1:, ::2] = b[:-1, ::2]
    c *= 0.5
    return c


STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: xp.tanh(a * b),
    lambda xp, a, b: a / (1 + b * b),
    lambda xp, a, b: xp.sin(a) - 0.5 * b,
    lambda xp, a, b: xp.exp(-a * a),
    lambda xp, a, b: xp.logaddexp(a, b),
    lambda xp, a, b: xp.where(xp.arange(a.shape[0]) % 3 == 0, a, b),
    lambda xp, a, b: a - xp.mean(b, axis=0),
    lambda xp, a, b: a * xp.cos(xp.sum(b, axis=1, keepdims=True) / b.shape[1]),
    lambda xp, a, b: a.T,
    lambda xp, a, b: a[::-1],
    lambda xp, a, b: xp.broadcast_to(a[:1], a.shape),
    lambda xp, a, b: xp.reshape(xp.reshape(a.T, (-1,)), a.shape),
    lambda xp, a, b: xp.concat([a[:2], b[2:]]),
    lambda xp, a, b: xp.cumulative_sum(a, axis=1) / a.shape[1],
    lambda xp, a, b: xp.tanh(a @ b / a.shape[0]),
    lambda xp, a, b: pa.softmax(a) + pa.gelu(b),
    lambda xp, a, b: pa.scan(lambda c, x: (c / 2 + x, xp.tanh(c)), a[0], b)[1],
    _written,
]


def program(seed):
    rng = np.random.default_rng(seed)
    calls = [(STEPS[rng.integers(len(STEPS))], *rng.integers(1, 4, 2)) for _ in range(20)]

    def f(values):
        xp, values = pa.namespace(*values), list(values)
        for step, i, j in calls:
            values.append(step(xp, values[-i], values[-j]))
        return sum(xp.mean(y * y) for y in values[-4:]), values[8::3]

    return f


@pytest.mark.parametrize("seed", range(8))
def test_values_and_gradients(device, seed):
    # The larger size is enough for regions to be fused.
    f, size = program(seed), 150 if seed % 2 and device.backend in ("numpy", "torch") else 5
    arrays, dxs = (list(own) for own in np.random.default_rng(seed).normal(size=(2, 3, size, size)))
    compiled = pa.compile(pa.value_and_grad(f, has_aux=True))
    found, grads = pa.to_device(compiled(pa.to_device(arrays, device, dtype="float32")), "numpy")
    assert_close(found, f(arrays), rtol=1e-3, atol=1e-4)
    after, before = (
        f([x + side * dx for x, dx in zip(arrays, dxs, strict=True)])[0] for side in (1e-6, -1e-6)
    )
    slope = sum(np.sum(g * dx) for g, dx in zip(grads, dxs, strict=True))
    assert_close(slope, (after - before) / 2e-6, rtol=1e-3, atol=1e-4)

"""Every int32 operation of a kernel, and the values at which each is awkward."""

import numpy as np

from portarr_conformance.test_fuse import COMPARISONS

EDGES = np.int32([0, 1, -1, 7, 31, 32, 33, -32, 2**24 + 1, 2**31 - 1, -(2**31)])
UNARY = ["abs", "bitwise_invert", "negative"]
BITWISE = [f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")]
BINARY = ["add", "subtract", "multiply", "maximum", "minimum", *BITWISE, *COMPARISONS]


def integer_grid():
    a, b = (grid.ravel() for grid in np.meshgrid(EDGES, EDGES))
    return a, b, np.linspace(-1, 1, a.size, dtype=np.float32)


def on_integers(xp, a, b, x):
    named = [getattr(xp, name)(a, b) for name in BINARY]
    named += [getattr(xp, name)(a) for name in UNARY]
    numbers = a * (2**24 + 3), -(2**31) - a, xp.where(x > 0, a, -77), xp.full_like(a, 2**30 + 1)
    casts = xp.astype(a, xp.float32) * x, xp.astype(a > b, xp.int32), xp.astype(a, xp.bool)
    return *named, *numbers, *casts

"""Shapes and geometries at the edges of what is valid, on each of a device's own routes."""

import numpy as np
import pytest

from portarr_conformance.degenerate import FAMILIES, Draw, check, convolution


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls(device, family):
    for seed in range(3):
        check(device, family(Draw(seed)), f"seed {seed}:")


@pytest.mark.parametrize(
    ("x", "w", "stride", "padding", "dilation", "last"),
    [
        ((2, 1, 7, 1), (5, 1, 3, 1), (2, 2), (1, 1), (2, 2), True),
        ((3, 1, 1, 1), (17, 1, 1, 1), (3, 2), (1, 0), (2, 2), False),
        ((2, 1, 6, 6), (5, 1, 1, 1), (1, 3), (0, 0), (1, 1), True),
    ],
    ids=["oneDNN crashes", "XLA counts padding", "oneDNN loses dw"],
)
def test_convolutions_that_a_library_gets_wrong(device, x, w, stride, padding, dilation, last):
    draw = Draw(0)
    options = {"stride": stride, "padding": [(n, n) for n in padding], "dilation": dilation}
    check(device, convolution(draw, np.abs(draw.array(*x)) + 1, draw.array(*w), 1, last, **options))

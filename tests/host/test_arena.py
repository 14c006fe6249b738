"""The places of buffers in an arena."""

import numpy as np
import pytest

from portarr_ext.lowering.memory import LINE, _Home, _Life, _packed
from portarr_ext.lowering.views import Buffer


@pytest.mark.parametrize("seed", range(20))
def test_each_buffer_takes_the_lowest_place_that_is_free_for_its_life(seed):
    rng = np.random.default_rng(seed)
    lives = [
        _Life(Buffer("uint8", LINE * int(rng.integers(1, 6))), first, first + int(rng.integers(12)))
        for first in sorted(rng.integers(0, 40, 80).tolist())
    ]
    offsets, size = _packed([_Home([life]) for life in lives])
    busy_until = np.full(500, -1)
    for life in lives:
        count = life.buffer.count // LINE
        start = next(i for i in range(500) if busy_until[i : i + count].max() < life.first)
        assert offsets[life.buffer] == LINE * start
        busy_until[start : start + count] = life.last
    assert size == LINE * (np.flatnonzero(busy_until >= 0)[-1] + 1)

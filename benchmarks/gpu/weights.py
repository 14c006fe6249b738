"""Random weights that are quick to make, and the same in every process."""

import math
from typing import Any

import numpy as np

import portarr as pa

_DISTINCT = 250_007
"""How many numbers are drawn before they repeat. It is a prime, so no two rows are alike."""


class Weights:
    def __init__(self, dtype: str = "float32") -> None:
        self._rng, self._dtype = np.random.default_rng(0), dtype

    def normal(self, *shape: int, scale: float = 1.0) -> Any:
        drawn = self._rng.normal(0, scale, min(math.prod(shape), _DISTINCT))
        return np.resize(pa.to_device(drawn, "numpy", dtype=self._dtype), shape)

    def full(self, size: int, value: float) -> Any:
        return pa.to_device(np.full(size, float(value)), "numpy", dtype=self._dtype)

    def ids(self, count: int, *shape: int) -> Any:
        return self._rng.integers(count, size=shape, dtype=np.int32)

"""Stateless random numbers. One key gives the same numbers on every backend and in every release.

>>> first, second = split(key(0))
>>> randint(first, 4, high=10)
array([9, 3, 6, 9], dtype=int32)
"""

from portarr.random.discrete import bernoulli, categorical, permutation, randint
from portarr.random.keys import fold_in, key, split
from portarr.random.normals import normal, truncated_normal
from portarr.random.uniforms import uniform

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "truncated_normal",
    "uniform",
]

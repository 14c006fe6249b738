"""Stateless random numbers. One key gives the same numbers on every backend and in every release.

>>> first, second = split(key(0))
>>> randint(first, 4, high=10)
array([9, 3, 6, 9], dtype=int32)
"""

from portarr.random.choices import choice
from portarr.random.counts import binomial, poisson
from portarr.random.discrete import bernoulli, categorical, permutation, randint
from portarr.random.gammas import beta, dirichlet, exponential, gamma, student_t
from portarr.random.keys import fold_in, key, split
from portarr.random.multivariate import multivariate_normal
from portarr.random.normals import normal, truncated_normal
from portarr.random.uniforms import uniform

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "choice",
    "dirichlet",
    "exponential",
    "fold_in",
    "gamma",
    "key",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "split",
    "student_t",
    "truncated_normal",
    "uniform",
]

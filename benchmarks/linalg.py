"""`portarr.linalg` on NumPy, in float64, beside SciPy."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import scipy.linalg

from benchmarks.harness import Row, compare, show
from portarr import linalg

SHAPES = [(500, 500), (1000, 4, 4)]


def _case(shape: tuple[int, ...]) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal(shape) / shape[-1] ** 0.5, rng.standard_normal((*shape[:-1], 1))
    gram = a @ a.mT + np.eye(shape[-1])
    upper = np.linalg.cholesky(gram).mT.copy()
    for name, args in {
        "solve_triangular": (upper, b),
        "cholesky": (gram,),
        "lu": (a,),
        "lstsq": (a, b),
        "expm": (a,),
    }.items():
        ours, theirs = (partial(getattr(module, name), *args) for module in (linalg, scipy.linalg))
        yield compare(f"{name} {shape}", ours, {"SciPy": theirs}, rounds=3)


def rows() -> Iterator[Row]:
    for shape in SHAPES:
        yield from _case(shape)


if __name__ == "__main__":
    show(rows())

"""Special functions of a million elements, compiled on NumPy, beside SciPy and `jax.jit`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.scipy.special
import numpy as np
import scipy.special

import portarr as pa
from benchmarks.harness import Row, compare, show

SIZE = 1_000_000
RANGES: dict[str, list[tuple[float, float]]] = {
    "gammaln gamma digamma polygamma entr i0 i0e i1 i1e": [(0.1, 20)],
    "erf erfc erfcx ndtr log_ndtr expit log_expit": [(-5, 5)],
    "erfinv erfcinv ndtri logit": [(0, 1)],
    "betaln beta xlogy xlog1py rel_entr": [(0.1, 20), (0.1, 20)],
    "gammainc gammaincc chdtrc": [(0.1, 20), (0.1, 20)],
    "betainc": [(0.1, 20), (0.1, 20), (0, 1)],
    "stdtr": [(1, 50), (-5, 5)],
    "fdtrc": [(1, 20), (1, 50), (0, 5)],
}
"""For some functions, the range of each argument."""


def _of(library: Any, name: str) -> Callable[..., Any]:
    function = getattr(library, name)
    return partial(function, 1) if name == "polygamma" else function


def _awaited(jitted: Callable[..., Any], *arrays: Any) -> None:
    jitted(*arrays).block_until_ready()


def rows_of(name: str, args: list[Any]) -> Iterator[Row]:
    work, ours = f"{name}, {args[0].dtype}", partial(pa.compile(_of(pa.special, name)), *args)
    theirs = partial(_of(scipy.special, name), *args)
    np.testing.assert_allclose(ours(), theirs(), rtol=1e-4, atol=1e-5)
    yield compare(work, ours, {"SciPy": theirs}, 0.5, rounds=2)
    if hasattr(jax.scipy.special, name):
        jitted = jax.jit(_of(jax.scipy.special, name))
        peer = partial(_awaited, jitted, *map(jax.numpy.asarray, args))
        yield compare(work, ours, {"jax.jit": peer}, 1.0, rounds=2)


def rows() -> Iterator[Row]:
    jax.config.update("jax_enable_x64", True)
    random = np.random.default_rng(0)
    for names, ranges in RANGES.items():
        args = [random.uniform(low, high, SIZE) for low, high in ranges]
        for name in names.split():
            for dtype in ("float32", "float64"):
                yield from rows_of(name, [x.astype(dtype) for x in args])


if __name__ == "__main__":
    show(rows())

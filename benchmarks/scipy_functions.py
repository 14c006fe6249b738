"""How many of SciPy's array-API functions compile and differentiate, beside JAX.

A function counts if its result is SciPy's on NumPy, or its gradient agrees with finite differences
of that. `python -m benchmarks.scipy_functions numpy stats.` says why each of `scipy.stats` fails on
NumPy, and `python -m benchmarks.scipy_functions left-out` lists those that have no example call.
"""

import argparse
import functools
import importlib
import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.harness import Row, show

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads it when it is first imported

from scipy._lib._array_api import xp_capabilities_table
from scipy.spatial.transform import RigidTransform, Rotation

from benchmarks.scipy_examples import EXAMPLES, Example

MODULES = """cluster.hierarchy cluster.vq constants differentiate fft integrate interpolate linalg
    ndimage optimize optimize.elementwise signal signal.windows spatial.transform special stats"""
DEVICES = ("numpy", "torch:cpu", "mlx")
PEER = "jax"
TOLERANCE = 1e-5
STEP = 1e-6


class Wrong(Exception):
    """A call returned, with an answer that is not SciPy's."""


def capable() -> list[str]:
    """The public functions and methods that SciPy's table does not confine to NumPy."""
    table = xp_capabilities_table
    public: dict[str, Any] = {}
    for module_name in MODULES.split():
        module = importlib.import_module(f"scipy.{module_name}")
        public |= {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    for cls in (Rotation, RigidTransform):
        for name in vars(cls):
            public[f"spatial.transform.{cls.__name__}.{name}"] = getattr(cls, name)
    marked = {name: table[f] for name, f in public.items() if callable(f) and f in table}
    return sorted(name for name, marks in marked.items() if not marks["np_only"])


def _arrays_of(result: Any) -> list[Any]:
    if isinstance(result, Rotation | RigidTransform):
        return [result.as_matrix()]
    if hasattr(result, "pvalue"):
        return [result.statistic, result.pvalue]
    if hasattr(result, "mean_direction"):
        return [result.mean_direction, result.mean_resultant_length]
    if isinstance(result, tuple | list):
        return [x for part in result for x in _arrays_of(part)]
    return [] if isinstance(result, str) else [result]


def _on_host(x: Any) -> np.ndarray:
    return np.asarray(pa.to_device(x, "numpy"))


def _check(ours: Any, theirs: Any) -> None:
    ours, theirs = _on_host(ours) * 1.0, np.asarray(theirs) * 1.0
    if ours.shape != theirs.shape:
        raise Wrong(f"the shape is {ours.shape}, and SciPy's is {theirs.shape}")
    scale = np.max(np.abs(theirs), where=np.isfinite(theirs), initial=1e-3)
    if not np.allclose(ours, theirs, rtol=0, atol=TOLERANCE * scale, equal_nan=True):
        raise Wrong(f"{ours.ravel()[:3]} where SciPy gives {theirs.ravel()[:3]}")


def _loss(example: Example, floats: list[Any], arrays: list[Any]) -> Any:
    """A sum of the results, with unequal weights, as a function of the floating arguments."""
    given = iter(floats)
    pairs = zip(arrays, example.arrays, strict=True)
    xp = pa.namespace(*floats)
    args = [next(given) if x.dtype == float else xp.asarray(y) for y, x in pairs]
    results = _arrays_of(example(args))
    total = xp.zeros((), dtype=floats[0].dtype)
    for result in results:
        y = xp.reshape(xp.asarray(result), (-1,))
        if xp.isdtype(y.dtype, "complex floating"):
            y = xp.real(y) + 2 * xp.imag(y)
        weights = xp.cos(xp.arange(y.shape[0], dtype=total.dtype) ** 2)
        total = total + xp.sum(xp.astype(y, total.dtype) * weights)
    return total


@functools.cache
def _slopes(name: str) -> list[tuple[np.ndarray, float]] | None:
    """A direction for each floating argument, and the slope along it, by central differences.

    There are none if the results do not vary smoothly with all those arguments, or with any.
    """
    example, rng = EXAMPLES[name], np.random.default_rng(0)
    floats = [x for x in example.arrays if x.dtype == float]

    def slope(moved: int, direction: np.ndarray, step: float) -> float:
        ends = [
            [x + sign * step * direction if i == moved else x for i, x in enumerate(floats)]
            for sign in (1, -1)
        ]
        above, below = (_loss(example, end, example.arrays) for end in ends)
        return float(above - below) / (2 * step)

    slopes = []
    for i, x in enumerate(floats):
        direction = rng.normal(size=x.shape)
        try:
            fine, coarse = slope(i, direction, STEP), slope(i, direction, 4 * STEP)
        except ValueError:  # the argument has a structure, which the step breaks
            return None
        if not np.isclose(fine, coarse, rtol=1e-6):
            return None
        slopes.append((direction, fine))
    return slopes if any(abs(slope) > 1e-6 for _, slope in slopes) else None


def _prepare(example: Example, device: str) -> tuple[list[Any], Any, Any]:
    """The example's arrays on a device, and its `compile` and `value_and_grad`."""
    if device == PEER:
        jax = importlib.import_module("jax")
        jax.config.update("jax_enable_x64", True)
        return pa.to_device(example.arrays, "jax:cpu:0"), jax.jit, jax.value_and_grad
    arrays = pa.to_device([x.copy() for x in example.arrays], device, dtype="float64")
    return arrays, pa.compile, pa.value_and_grad


def check_compiled(name: str, device: str) -> None:
    example = EXAMPLES[name]
    arrays, compile, _ = _prepare(example, device)
    results = compile(lambda arrays: _arrays_of(example(arrays)))(arrays)
    for ours, theirs in zip(results, _arrays_of(example(example.arrays)), strict=True):
        _check(ours, theirs)


def check_gradient(name: str, device: str) -> None:
    example = EXAMPLES[name]
    arrays, compile, value_and_grad = _prepare(example, device)
    floats = [y for y, x in zip(arrays, example.arrays, strict=True) if x.dtype == float]
    differentiated = value_and_grad(lambda floats, arrays: _loss(example, floats, arrays))
    try:
        _, grads = differentiated(floats, arrays)
    except Exception:
        if device in ("numpy", PEER):
            raise
        # Outside `compile`, SciPy has met the library's own arrays, and taken its way for those.
        _, grads = compile(differentiated)(floats, arrays)
    for grad, (direction, slope) in zip(grads, _slopes(name) or (), strict=True):
        terms = 0 * direction if grad is None else _on_host(grad) * direction
        if not abs(terms.sum() - slope) <= TOLERANCE * (np.abs(terms).sum() + 1e-2):
            raise Wrong(f"the slope is {terms.sum():.7g}, and by differences {slope:.7g}")


def outcomes(check: Callable[[str, str], None], device: str, names: list[str]) -> dict[str, str]:
    """For each function to which the check applies, why it fails, or "" if it passes."""
    found = {}
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            if check is check_gradient and _slopes(name) is None:
                continue
            try:
                check(name, device)
                found[name] = ""
            except Exception as error:
                found[name] = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return found


def rows() -> Iterator[Row]:
    names = [name for name in capable() if name in EXAMPLES]
    for check, ours, theirs in (
        (check_compiled, "compile", "jax.jit"),
        (check_gradient, "value_and_grad", "jax.grad"),
    ):
        peer = list(outcomes(check, PEER, names).values())
        for device in DEVICES:
            taken = list(outcomes(check, device, names).values()).count("")
            work = f"{ours} on {device} takes {taken} of {len(peer)}, and JAX {peer.count('')}"
            yield Row(work, len(peer) - taken, theirs, len(peer) - peer.count(""), 1, "functions")


def main() -> None:
    parser = argparse.ArgumentParser(description=inspect.cleandoc(__doc__))
    parser.add_argument("what", nargs="?", choices=[*DEVICES, PEER, "left-out"])
    parser.add_argument("prefix", nargs="?", default="", help="such as stats. or stats.ttest")
    given = parser.parse_args()
    names = [name for name in capable() if name.startswith(given.prefix)]
    if given.what is None:
        show(rows())
    elif given.what == "left-out":
        print(*(name for name in names if name not in EXAMPLES), sep="\n")
    else:
        for check in (check_compiled, check_gradient):
            found = outcomes(check, given.what, [name for name in names if name in EXAMPLES])
            print(f"{check.__name__}: {list(found.values()).count('')} of {len(found)} pass")
            print(*(f"  {name}: {why}" for name, why in found.items() if why), sep="\n")


if __name__ == "__main__":
    main()

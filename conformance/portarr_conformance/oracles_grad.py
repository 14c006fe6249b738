"""Gradients by finite differences, and functions that between them use every rule of the tape."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import portarr as pa
from portarr.plugin import Array, Host, constant, dtype_of

Shapes: TypeAlias = Sequence[tuple[int, ...]]
Case: TypeAlias = tuple[Callable[..., Any], Shapes]


def inputs(shapes: Shapes, seed: int = 0) -> list[Host]:
    """Values between 0.1 and 0.9 that float32 holds exactly, too far apart to meet at a kink."""
    sizes = [math.prod(shape) for shape in shapes]
    values = np.random.default_rng(seed).permutation(np.linspace(0.17, 0.9, sum(sizes)) ** 1.2)
    parts = np.split(values.astype(np.float32).astype(np.float64), np.cumsum(sizes)[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def as_loss(function: Callable[..., Any]) -> Callable[[list[Array]], Array]:
    """A scalar in which each element of `function(xp, *arrays)` has a weight of its own."""

    def loss(arrays: list[Array]) -> Array:
        xp = pa.namespace(*arrays)
        result = function(xp, *arrays)
        terms = []
        for i, y in enumerate(result if isinstance(result, tuple | list) else [result]):
            y = np.asarray(y) if isinstance(y, np.generic) else y
            weights = np.cos(np.arange(math.prod(y.shape)) + i).reshape(y.shape)
            terms.append(xp.sum(y * constant(weights, y, dtype_of(y))))
        return sum(terms[1:], terms[0])

    return loss


def finite_differences(loss: Callable[[list[Host]], Any], arrays: list[Host]) -> list[Host]:
    """Central differences in float64."""
    grads = [np.zeros_like(x) for x in arrays]
    for x, grad in zip(arrays, grads, strict=True):
        for index in np.ndindex(x.shape):
            middle, sides = x[index], []
            for step in (1e-6, -1e-6):
                x[index] = middle + step
                sides.append(float(loss(arrays)))
            x[index], grad[index] = middle, (sides[0] - sides[1]) / 2e-6
    return grads


def ids(like: Array, values: Any) -> Array:
    return constant(values, like, "int32")


def _unary(name: str, shift: float = 0) -> Case:
    return (lambda xp, x: getattr(xp, name)(x + shift)), [MATRIX]


def _binary(name: str, shift: float = 0) -> Case:
    return (lambda xp, a, b: getattr(xp, name)(a + shift, b + shift)), [(2, 1, 3), (2, 1)]


def _reduction(name: str, **options: Any) -> Case:
    return (lambda xp, x: getattr(xp, name)(x, **options)), [CUBE]


def _norm(**options: Any) -> Case:
    return (lambda xp, x: xp.linalg.vector_norm(x - 0.52, **options)), [CUBE]


def _reflected(xp: Any, x: Array) -> Any:
    c = constant([[1.0, 2.0, 3.5], [0.5, 4.0, 5.0]], x, dtype_of(x))
    return c + x, c - x, c * x, c / x, c**x, c @ x.T, xp.where(c < 4 * x, x, c)


MATRIX, CUBE = (2, 3), (2, 3, 2)
_SMOOTH = "acos asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 negative positive"
_MORE = "reciprocal sin sinh sqrt square tan tanh real conj ceil floor round trunc sign"
_PAIRED = "add subtract multiply divide pow maximum minimum remainder floor_divide logaddexp"

CASES: dict[str, Case] = {
    **{name: _unary(name) for name in (*_SMOOTH.split(), *_MORE.split())},
    "abs": _unary("abs", -0.5),
    "acosh": _unary("acosh", 1),
    **{name: _binary(name) for name in _PAIRED.split()},
    **{name: _binary(name, -0.52) for name in ("atan2", "hypot", "copysign")},
    "operators": (lambda xp, a, b: (a + b) * (a - b) / b**a + -a * abs(+b), [MATRIX, (3,)]),
    "operators with scalars": (lambda xp, x: (2 - x) * 3 + 2**x / (1 / x + x**3), [MATRIX]),
    "operators with constants": (_reflected, [MATRIX]),
    "operators on 0-d": (lambda xp, a, b: a * b + xp.exp(a) ** 2, [(), ()]),
    "clip": (lambda xp, x: xp.clip(x, min=0.3, max=0.7), [MATRIX]),
    "clip above": (lambda xp, x, high: xp.clip(x, max=high), [MATRIX, (3,)]),
    "clip between": (lambda xp, x, a, b: xp.clip(x, a / 2, b / 2 + 0.45), [CUBE, (2,), (3, 1)]),
    "where": (lambda xp, a, b: xp.where(a > 0.5, a, b), [MATRIX, (2, 1)]),
    **{name: _reduction(name) for name in ("sum", "mean", "max", "min", "prod", "var", "std")},
    **{f"{name} axis": _reduction(name, axis=-2) for name in ("sum", "max", "prod")},
    **{f"{name} axes": _reduction(name, axis=(0, 2), keepdims=True) for name in ("mean", "min")},
    **{f"{name} corrected": _reduction(name, axis=1, correction=1) for name in ("var", "std")},
    "cumulative_sum": _reduction("cumulative_sum", axis=1, include_initial=True),
    "cumulative_prod": _reduction("cumulative_prod", axis=-2),
    "diff": (lambda xp, x, a: xp.diff(x, axis=1, n=2, prepend=a), [MATRIX, (2, 2)]),
    "linalg.vector_norm": _norm(),
    **{f"linalg.vector_norm {p}": _norm(axis=1, ord=p) for p in (1, 3, math.inf, -math.inf)},
    "linalg.matrix_norm": (lambda xp, x: xp.linalg.matrix_norm(x), [CUBE]),
    "linalg.trace": (lambda xp, x: xp.linalg.trace(x), [(2, 3, 3)]),
    "linalg.diagonal": (lambda xp, x: xp.linalg.diagonal(x, offset=-1), [CUBE]),
    "reshape": (lambda xp, x: xp.reshape(x.mT, (-1, 3)), [CUBE]),
    "permute_dims": (lambda xp, x: xp.permute_dims(x, (1, 2, 0)), [CUBE]),
    "matrix_transpose": (lambda xp, x: xp.matrix_transpose(x), [CUBE]),
    "moveaxis": (lambda xp, x: xp.moveaxis(x, 0, -1), [CUBE]),
    "expand_dims": (lambda xp, x: xp.expand_dims(x, axis=1), [MATRIX]),
    "squeeze": (lambda xp, x: xp.squeeze(x, axis=1), [(2, 1, 3)]),
    "flip": _reduction("flip", axis=1),
    "roll": (lambda xp, x: (xp.roll(x, (1, -1), axis=(1, 2)), xp.roll(x, 5)), [CUBE]),
    "tril": _reduction("tril", k=-1),
    "triu": _reduction("triu"),
    "sort": _reduction("sort", axis=1, descending=True),
    "concat": (lambda xp, a, b: xp.concat([a, xp.ones_like(a), b, a], axis=-1), [MATRIX, (2, 1)]),
    "concat flat": (lambda xp, a, b: xp.concat((a, b), axis=None), [MATRIX, (2,)]),
    "stack": (lambda xp, a, b: xp.stack([a, b, a], axis=-2), [MATRIX, MATRIX]),
    "unstack": (lambda xp, x: xp.unstack(x, axis=1)[::2], [CUBE]),
    "broadcast_to": (lambda xp, x: xp.broadcast_to(x, (2, 2, 3)), [(2, 1)]),
    "broadcast_arrays": (lambda xp, a, b: xp.broadcast_arrays(a, b), [(2, 1), (3,)]),
    "meshgrid": (lambda xp, a, b: xp.meshgrid(a, b), [(2,), (3,)]),
    "tile": (lambda xp, x: xp.tile(x, (2, 1, 2)), [MATRIX]),
    "repeat": (lambda xp, x: xp.repeat(x, 2, axis=1), [MATRIX]),
    "astype": (lambda xp, x: xp.astype(x, x.dtype), [MATRIX]),
    "asarray": (lambda xp, x: xp.asarray(x), [MATRIX]),
    "take": (lambda xp, x: [xp.take(x, ids(x, [1, 0, 1]), axis=i) for i in (0, 1)], [CUBE]),
    "take_along_axis": (
        lambda xp, x: xp.take_along_axis(x, constant([[2, 2], [0, 1]], x, _index(x)), axis=1),
        [MATRIX],
    ),
    "index by slices": (lambda xp, x: (x[1:, :2, ...], x[:, ::2, :], x[..., None, 1]), [CUBE]),
    "index by integers": (lambda xp, x: (x[0, -1, 1], x[-1, ...], x, x[0, -1, :]), [CUBE]),
    "index by an array": (lambda xp, x: x[ids(x, [2, 0, 2, -1, 2])], [(4,)]),
    "index by arrays": (lambda xp, x: x[ids(x, [[0], [1], [1]]), ids(x, [2, 2, 0])], [MATRIX]),
    "matmul": (lambda xp, a, b: a @ b, [(2, 1, 2, 3), CUBE]),
    "matmul by a matrix": (lambda xp, a, b: xp.matmul(a, b), [CUBE, MATRIX]),
    "matmul with vectors": (lambda xp, a, v: (a.mT @ v, v @ a, v @ v), [CUBE, (3,)]),
    "tensordot": (lambda xp, a, b: xp.tensordot(a, b, axes=((1, 0), (1, 0))), [CUBE, MATRIX]),
    "tensordot by count": (lambda xp, a, b: xp.tensordot(a, b, axes=1), [CUBE, MATRIX]),
    "vecdot": (lambda xp, a, b: xp.vecdot(a, b, axis=-2), [CUBE, (3, 1)]),
    "linalg.outer": (lambda xp, a, b: xp.linalg.outer(a, b), [(2,), (3,)]),
    "linalg.cross": (lambda xp, a, b: xp.linalg.cross(a, b), [MATRIX, (1, 3)]),
}


def _index(x: Array) -> str:
    return "int64" if "int64" in pa.device_of(x).dtypes else "int32"

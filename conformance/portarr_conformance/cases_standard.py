"""Calls that between them use every function of the array API standard, and every primitive.

A case is named for its function. Each is run for its values, its gradients and its batches.
"""

import math
from typing import Any

import portarr as pa
from portarr.plugin import Array, constant, dtype_of
from portarr_conformance.gradients import Case


def ids(like: Array, values: Any) -> Array:
    return constant(values, like, "int32")


def _unary(name: str, shift: float = 0) -> Case:
    return (lambda xp, x: getattr(xp, name)(x + shift)), [MATRIX]


def _binary(name: str, shift: float = 0) -> Case:
    return (lambda xp, a, b: getattr(xp, name)(a + shift, b + shift)), [(2, 1, 3), (2, 1)]


def _of_a_cube(name: str, **options: Any) -> Case:
    return (lambda xp, x: getattr(xp, name)(x, **options)), [CUBE]


def _norm(**options: Any) -> Case:
    return (lambda xp, x: xp.linalg.vector_norm(x - 0.52, **options)), [CUBE]


def _reflected(xp: Any, x: Array) -> Any:
    c = constant([[1.0, 2.0, 3.5], [0.5, 4.0, 5.0]], x, dtype_of(x))
    return c + x, c - x, c * x, c / x, c**x, c @ x.T, xp.where(c < 4 * x, x, c)


def _whole(xp: Any, x: Array) -> Array:
    """The inputs of a case, spread over the integers from -4 to 3."""
    return xp.astype(xp.floor(x * 8.1) - 4, xp.int32)


def _complex(xp: Any, a: Array, b: Array) -> Array:
    wide = xp.complex128 if dtype_of(a) == "float64" else xp.complex64
    return xp.astype(a, wide) + xp.astype(b, wide) * 1j


def _of_complex(*names: str) -> Case:
    def function(xp: Any, a: Array, b: Array) -> Any:
        return [getattr(xp, name)(_complex(xp, a, b)) for name in names]

    return function, [(3,), (3,)]


def _integers(name: str, positive: bool = False) -> Case:
    def function(xp: Any, a: Array, b: Array) -> Array:
        divisor = xp.where(_whole(xp, b) == 0, 5, _whole(xp, b))
        return getattr(xp, name)(_whole(xp, a), xp.abs(divisor) if positive else divisor)

    return function, [(2, 4), (4,)]


def _logical(name: str) -> Case:
    return (lambda xp, a, b: getattr(xp, name)(a > 0.5, b > 0.5)), [MATRIX, (3,)]


def _of_special(name: str) -> Case:
    return (lambda xp, x: getattr(xp, name)(x * constant(_SPECIAL, x, dtype_of(x)))), [(5,)]


def _of_truths(name: str) -> Case:
    return (lambda xp, x: [getattr(xp, name)(x > 0.4, axis=i) for i in (None, 1, (0, 2))]), [CUBE]


def _of_extremes(name: str) -> Case:
    axes = None, 1, -1
    return (lambda xp, x: [getattr(xp, name)(x, axis=i, keepdims=i == 1) for i in axes]), [CUBE]


def _unique(name: str) -> Case:
    return (lambda xp, x: getattr(xp, name)(_whole(xp, x))), [(3, 4)]


def _widest_index(x: Array) -> str:
    return "int64" if "int64" in pa.device_of(x).dtypes else "int32"


def _beside(x: Array) -> dict[str, Any]:
    return {"dtype": x.dtype, "device": pa.device_of(x)}


def _eye(xp: Any, x: Array) -> Array:
    rows, columns = x.shape[-2:]
    return constant(
        [[(i + 2) * (i == j) for j in range(columns)] for i in range(rows)], x, dtype_of(x)
    )


def _adjoint(xp: Any, x: Array) -> Array:
    return xp.matrix_transpose(xp.conj(x) if "complex" in dtype_of(x) else x)


def _linalg(
    name: str, use: Any = None, shape: Any = (2, 3, 3), hermitian: bool = False, **options: Any
) -> dict[str, Case]:
    """A real case and a complex one. `use` removes what is arbitrary, such as a vector's sign."""

    def function(xp: Any, a: Array, b: Array = None) -> Any:
        x = a + _eye(xp, a) if b is None else _complex(xp, a + _eye(xp, a), b)
        y = getattr(xp.linalg, name)(x + _adjoint(xp, x) if hermitian else x, **options)
        return y if use is None else use(xp, *y) if isinstance(y, tuple) else use(xp, y)

    label = " ".join(map(str, [f"linalg.{name}", *shape[-2:], *options.values()]))
    return {label: (function, [shape]), f"{label} complex": (function, [shape[-2:], shape[-2:]])}


def _singular_vectors(xp: Any, u: Array, s: Array, vh: Array) -> Any:
    k = s.shape[-1]
    u, vh = u[..., :k], vh[..., :k, :]
    return s, xp.abs(u), xp.abs(vh), xp.matmul(u, vh)  # `@` may round to TF32


def _eigenvectors(xp: Any, values: Array, vectors: Array) -> Any:
    return xp.sum(xp.pow(values, 3), axis=-1), xp.abs(vectors) ** 2 @ xp.abs(values)[..., None]


def _fft(name: str, real: bool = False, **options: Any) -> Case:
    def function(xp: Any, a: Array, b: Array) -> Any:
        transform, x = getattr(xp.fft, name), a * b if real else _complex(xp, a, b)
        return transform(x), transform(x, **options)

    return function, [(3, 4), (3, 4)]


def _frequencies(name: str) -> Case:
    return (lambda xp, x: x[0] * getattr(xp.fft, name)(5, d=0.5, **_beside(x))), [(2,)]


def _made(name: str, *args: Any, **options: Any) -> Case:
    return (lambda xp, x: x[0] * getattr(xp, name)(*args, **options, **_beside(x))), [(2,)]


MATRIX, CUBE = (2, 3), (2, 3, 2)
_SPECIAL = [math.nan, math.inf, -math.inf, 0, -1]
_UNARY = (
    "acos asin asinh atan atanh cos cosh exp expm1 log log1p log2 log10 negative positive "
    "reciprocal sin sinh sqrt square tan tanh real conj ceil floor round trunc sign"
)
_BINARY = "add subtract multiply divide pow maximum minimum remainder floor_divide logaddexp"

CASES: dict[str, Case] = {
    **{name: _unary(name) for name in _UNARY.split()},
    "abs": _unary("abs", -0.5),
    "acosh": _unary("acosh", 1),
    **{name: _binary(name) for name in _BINARY.split()},
    **{name: _binary(name, -0.52) for name in ("atan2", "hypot", "copysign")},
    "operators": (lambda xp, a, b: (a + b) * (a - b) / b**a + -a * abs(b), [MATRIX, (3,)]),
    "operators with scalars": (lambda xp, x: (2 - x) * 3 + 2**x / (1 / x + x**3), [MATRIX]),
    "operators with constants": (_reflected, [MATRIX]),
    "operators on 0-d": (lambda xp, a, b: a * b + xp.exp(a) ** 2, [(), ()]),
    "clip": (lambda xp, x: xp.clip(x, min=0.3, max=0.7), [MATRIX]),
    "clip above": (lambda xp, x, high: xp.clip(x, max=high), [MATRIX, (3,)]),
    "clip between": (lambda xp, x, a, b: xp.clip(x, a / 2, b / 2 + 0.45), [CUBE, (2,), (3, 1)]),
    "where": (lambda xp, a, b: xp.where(a > 0.5, a, b), [MATRIX, (2, 1)]),
    **{name: _of_a_cube(name) for name in ("sum", "mean", "max", "min", "prod", "var", "std")},
    **{f"{name} axis": _of_a_cube(name, axis=-2) for name in ("sum", "max", "prod")},
    **{f"{name} axes": _of_a_cube(name, axis=(0, 2), keepdims=True) for name in ("mean", "min")},
    **{f"{name} corrected": _of_a_cube(name, axis=1, correction=1) for name in ("var", "std")},
    "cumulative_sum": _of_a_cube("cumulative_sum", axis=1, include_initial=True),
    "cumulative_prod": _of_a_cube("cumulative_prod", axis=-2),
    "diff": (lambda xp, x, a: xp.diff(x, axis=1, n=2, prepend=a), [MATRIX, (2, 2)]),
    "linalg.vector_norm": _norm(),
    **{f"linalg.vector_norm {p}": _norm(axis=1, ord=p) for p in (1, 3, math.inf, -math.inf)},
    "linalg.matrix_norm": (lambda xp, x: xp.linalg.matrix_norm(x), [CUBE]),
    "linalg.trace": (lambda xp, x: xp.linalg.trace(x), [(2, 3, 3)]),
    "linalg.diagonal": (lambda xp, x: xp.linalg.diagonal(x, offset=-1), [CUBE]),
    "reshape": (lambda xp, x: xp.reshape(xp.matrix_transpose(x), (-1, 3)), [CUBE]),
    "permute_dims": (lambda xp, x: xp.permute_dims(x, (1, 2, 0)), [CUBE]),
    "matrix_transpose": (lambda xp, x: xp.matrix_transpose(x), [CUBE]),
    "moveaxis": (lambda xp, x: xp.moveaxis(x, 0, -1), [CUBE]),
    "expand_dims": (lambda xp, x: xp.expand_dims(x, axis=1), [MATRIX]),
    "squeeze": (lambda xp, x: xp.squeeze(x, axis=1), [(2, 1, 3)]),
    "flip": _of_a_cube("flip", axis=1),
    "roll": (lambda xp, x: (xp.roll(x, (1, -1), axis=(1, 2)), xp.roll(x, 5)), [CUBE]),
    "tril": _of_a_cube("tril", k=-1),
    "triu": _of_a_cube("triu"),
    "sort": _of_a_cube("sort", axis=1, descending=True),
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
        lambda xp, x: xp.take_along_axis(
            x, constant([[2, 2], [0, 1]], x, _widest_index(x)), axis=1
        ),
        [MATRIX],
    ),
    "index by slices": (lambda xp, x: (x[1:, :2, ...], x[:, ::2, :], x[..., None, 1]), [CUBE]),
    "index by integers": (lambda xp, x: (x[0, -1, 1], x[-1, ...], x, x[0, -1, :]), [CUBE]),
    "index by an array": (lambda xp, x: x[ids(x, [2, 0, 2, -1, 2])], [(4,)]),
    "index by arrays": (lambda xp, x: x[ids(x, [[0], [1], [1]]), ids(x, [2, 2, 0])], [MATRIX]),
    "matmul": (lambda xp, a, b: a @ b, [(2, 1, 2, 3), CUBE]),
    "matmul by a matrix": (lambda xp, a, b: xp.matmul(a, b), [CUBE, MATRIX]),
    "matmul with vectors": (
        lambda xp, a, v: (xp.matrix_transpose(a) @ v, v @ a, v @ v),
        [CUBE, (3,)],
    ),
    "tensordot": (lambda xp, a, b: xp.tensordot(a, b, axes=((1, 0), (1, 0))), [CUBE, MATRIX]),
    "tensordot by count": (lambda xp, a, b: xp.tensordot(a, b, axes=1), [CUBE, MATRIX]),
    "vecdot": (lambda xp, a, b: xp.vecdot(a, b, axis=-2), [CUBE, (3, 1)]),
    "linalg.outer": (lambda xp, a, b: xp.linalg.outer(a, b), [(2,), (3,)]),
    "linalg.cross": (lambda xp, a, b: xp.linalg.cross(a, b), [MATRIX, (1, 3)]),
    "linalg.matmul": (lambda xp, a, b: xp.linalg.matmul(a, b), [MATRIX, (3,)]),
    "linalg.matrix_transpose": (lambda xp, x: xp.linalg.matrix_transpose(x), [MATRIX]),
    "linalg.tensordot": (lambda xp, a, b: xp.linalg.tensordot(a, b), [MATRIX, MATRIX]),
    "linalg.vecdot": (lambda xp, a, b: xp.linalg.vecdot(a, b), [MATRIX, (3,)]),
    **_linalg("cholesky", hermitian=True),
    **_linalg("cholesky", hermitian=True, upper=True),
    **_linalg("det"),
    **_linalg("slogdet"),
    **_linalg("inv"),
    **_linalg("eigh", lambda xp, w, v: (w, xp.abs(v)), hermitian=True),
    **_linalg("eigvalsh", hermitian=True),
    **_linalg("eig", _eigenvectors),
    **_linalg("eigvals", lambda xp, w: xp.sum(xp.pow(w, 3), axis=-1)),
    **_linalg("qr", lambda xp, q, r: (xp.abs(q), xp.abs(r)), (2, 3, 2)),
    **_linalg("qr", lambda xp, q, r: (xp.abs(q), xp.abs(r)), MATRIX, mode="complete"),
    **_linalg("svd", _singular_vectors, (2, 3, 2), full_matrices=False),
    **_linalg("svd", _singular_vectors, MATRIX),
    **_linalg("svdvals", shape=CUBE),
    **_linalg("pinv", shape=CUBE),
    **_linalg("pinv", shape=MATRIX, rtol=0.01),
    "linalg.matrix_rank": (
        lambda xp, x: [xp.linalg.matrix_rank(y) for y in (x, x[:, :, :1] * x[:, :1, :])],
        [CUBE],
    ),
    "linalg.matrix_power": (
        lambda xp, x: [xp.linalg.matrix_power(x + _eye(xp, x), n) for n in (-2, 0, 1, 3)],
        [(2, 2, 2)],
    ),
    "linalg.matrix_norm orders": (
        lambda xp, x: [
            xp.linalg.matrix_norm(x - 0.52, ord=p, keepdims=True)
            for p in ("nuc", 1, -1, 2, -2, math.inf, -math.inf)
        ],
        [CUBE],
    ),
    "linalg.solve": (
        lambda xp, a, b: [xp.linalg.solve(a + _eye(xp, a), y) for y in (b, b[:, 0])],
        [(2, 3, 3), (3, 2)],
    ),
    "linalg.solve complex": (
        lambda xp, a, b: xp.linalg.solve(_complex(xp, a + _eye(xp, a), b), _complex(xp, b, a)),
        [(2, 2), (2, 2)],
    ),
    "fft.fft": _fft("fft", n=5, axis=0, norm="ortho"),
    "fft.ifft": _fft("ifft", n=3, norm="forward"),
    "fft.rfft": _fft("rfft", real=True, n=5, norm="forward"),
    "fft.irfft": _fft("irfft", n=5, axis=0, norm="ortho"),
    "fft.hfft": _fft("hfft", n=7, norm="forward"),
    "fft.ihfft": _fft("ihfft", real=True, axis=0, norm="ortho"),
    "fft.fftn": _fft("fftn", s=(2, 5), axes=(1, 0), norm="forward"),
    "fft.ifftn": _fft("ifftn", axes=(0,), norm="ortho"),
    "fft.rfftn": _fft("rfftn", real=True, s=(4, 3), axes=(1, 0)),
    "fft.irfftn": _fft("irfftn", s=(3, 5), axes=(0, 1), norm="forward"),
    "fft.fftshift": _fft("fftshift", real=True, axes=0),
    "fft.ifftshift": _fft("ifftshift", real=True, axes=(0,)),
    "fft.fftfreq": _frequencies("fftfreq"),
    "fft.rfftfreq": _frequencies("rfftfreq"),
    "imag complex": _of_complex("imag", "real", "conj", "abs", "sign", "negative", "square"),
    "exp complex": _of_complex("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt"),
    "sin complex": _of_complex("sin", "cos", "tan", "asin", "acos", "atan", "reciprocal"),
    "sinh complex": _of_complex("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    "sum complex": _of_complex("sum", "prod", "mean", "cumulative_sum", "cumulative_prod"),
    "multiply complex": (
        lambda xp, a, b: [
            f(_complex(xp, a, b), _complex(xp, b, -a))
            for f in (xp.multiply, xp.divide, xp.pow, xp.vecdot)
        ],
        [(3,), (3,)],
    ),
    "nextafter": _binary("nextafter"),
    **{
        name: _binary(name)
        for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    },
    **{name: _of_special(name) for name in ("isnan", "isinf", "isfinite")},
    "signbit": _unary("signbit", -0.5),
    **{f"logical_{name}": _logical(f"logical_{name}") for name in ("and", "or", "xor")},
    "logical_not": (lambda xp, x: xp.logical_not(x > 0.5), [MATRIX]),
    **{f"bitwise_{name}": _integers(f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{
        f"bitwise_{side}_shift": _integers(f"bitwise_{side}_shift", positive=True)
        for side in ("left", "right")
    },
    "bitwise_invert": (lambda xp, x: xp.bitwise_invert(_whole(xp, x)), [MATRIX]),
    **{f"{name} of integers": _integers(name) for name in ("floor_divide", "remainder", "maximum")},
    "pow of integers": _integers("pow", positive=True),
    "remainder with signs": _binary("remainder", -0.52),
    "floor_divide with signs": _binary("floor_divide", -0.52),
    "maximum with numbers": (
        lambda xp, x: (xp.maximum(x, 0.5), xp.minimum(0.5, x), xp.pow(2.0, x), xp.atan2(x, 1)),
        [MATRIX],
    ),
    "where with numbers": (
        lambda xp, x: (xp.where(x > 0.5, x, 2), xp.where(x > 0.5, 0.5, x)),
        [MATRIX],
    ),
    "sum of integers": (
        lambda xp, x: [
            f(_whole(xp, x), axis=1) for f in (xp.sum, xp.prod, xp.max, xp.cumulative_sum)
        ],
        [MATRIX],
    ),
    **{name: _of_truths(name) for name in ("all", "any", "count_nonzero")},
    **{name: _of_extremes(name) for name in ("argmax", "argmin")},
    "argsort": (
        lambda xp, x: [xp.argsort(xp.round(3 * x), axis=1, descending=d) for d in (False, True)],
        [(2, 5)],
    ),
    "searchsorted": (
        lambda xp, a, b: [
            xp.searchsorted(xp.sort(xp.round(4 * a)), xp.round(4 * b), side=side)
            for side in ("left", "right")
        ],
        [(5,), MATRIX],
    ),
    "isin": (lambda xp, a, b: xp.isin(_whole(xp, a), _whole(xp, b)), [(2, 4), (3,)]),
    "moveaxis of tuples": (lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)), [CUBE]),
    "take from the end": (lambda xp, x: xp.take(x, ids(x, [-1, 0, -3]), axis=-1), [MATRIX]),
    "take_along_axis by int32": (
        lambda xp, x: xp.take_along_axis(x, ids(x, [[1, 0, -1]]), axis=0),
        [MATRIX],
    ),
    "zeros": _made("zeros", (2, 3)),
    "ones": _made("ones", 2),
    "empty": (lambda xp, x: x[0] * xp.ones_like(xp.empty((2, 1), **_beside(x))), [(2,)]),
    "full": _made("full", (2,), 1.5),
    "arange": _made("arange", 1, 8, 3),
    "arange of floats": _made("arange", 0.5, 2, 0.25),
    "linspace": _made("linspace", 1, 2, 5),
    "linspace without its end": _made("linspace", 1, 2, 4, endpoint=False),
    "eye": _made("eye", 2, 3, k=1),
    "asarray of lists": _made("asarray", [[1, 2], [3, 4]]),
    "zeros_like": (lambda xp, x: xp.zeros_like(x) + x, [MATRIX]),
    "ones_like": (lambda xp, x: xp.ones_like(x, dtype=xp.int32), [MATRIX]),
    "empty_like": (lambda xp, x: xp.ones_like(xp.empty_like(x)), [MATRIX]),
    "full_like": (lambda xp, x: xp.full_like(x, 2.5) * x, [MATRIX]),
}

SIZED_BY_VALUES: dict[str, Case] = {
    "nonzero": (lambda xp, x: xp.nonzero(x > 0.5), [MATRIX]),
    "repeat by an array": (lambda xp, x: xp.repeat(x, ids(x, [2, 0, 1]), axis=1), [MATRIX]),
    "unique_values": (lambda xp, x: xp.sort(xp.unique_values(x)), [MATRIX]),
    **{name: _unique(name) for name in ("unique_all", "unique_counts", "unique_inverse")},
}

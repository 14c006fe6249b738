"""The array API standard on torch: array-api-compat's, with portarr's meaning where it differs.

These are plain functions, so that `torch.compile` can follow them and `pickle` can name them.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import array_api_compat
import array_api_compat.torch as compat
import torch

from portarr.dispatch.namespace import amended
from portarr.plugin import Array
from portarr_ext.floors import older
from portarr_ext.standard import checking, integer_matmul, taking_numpy_scalars, with_positive_nans
from portarr_ext.torch.operands import SIGNED, inexact


def _gather(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    # `take_along_dim` wraps an index that is out of range, and `gather` raises.
    indices = torch.where(indices < 0, indices.long() + x.shape[axis], indices.long())
    axis %= x.ndim
    sizes = list(torch.broadcast_shapes(*(_without(y.shape, axis) for y in (x, indices))))
    x, indices = (y.expand(*sizes[:axis], -1, *sizes[axis + 1 :]) for y in (x, indices))
    return torch.gather(x, axis, indices)


def _without(shape: Any, axis: int) -> tuple[int, ...]:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _on_gpu(x: Array) -> bool:
    return x.is_cpu is False  # under `torch.fx`, it has no truth value


def _needs_checking(x: Array) -> bool:
    """Whether to check the indices into `x` before torch reads them.

    On CUDA a wrong index trips an assertion, after which the process can use no GPU.
    The check waits for the device, which a compiler or a CUDA graph's capture cannot do.
    """
    if not _on_gpu(x) or torch.compiler.is_compiling():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


_checked_take, _checked_gather = checking(compat.take, None), checking(_gather, -1)


def take(x: Array, indices: Array, /, **options: Any) -> Array:
    return (_checked_take if _needs_checking(x) else compat.take)(x, indices, **options)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    return _by_bits(_checked_gather if _needs_checking(x) else _gather, x, indices, axis=axis)


def sort(x: Array, /, **options: Any) -> Array:
    return compat.sort(with_positive_nans(x) if _on_gpu(x) else x, **options)


def argsort(x: Array, /, **options: Any) -> Array:
    return compat.argsort(with_positive_nans(x) if _on_gpu(x) else x, **options)


def _by_bits(move: Callable[..., Array], x: Array, *args: Any, **options: Any) -> Array:
    """Call a function that only moves elements, on a signed view where torch lacks the dtype."""
    if not isinstance(x, torch.Tensor) or x.dtype not in SIGNED:
        return move(x, *args, **options)
    return move(x.view(SIGNED[x.dtype]), *args, **options).view(x.dtype)


def sign(x: Array, /) -> Array:
    """`sign` without array-api-compat's write through a mask, which `torch.vmap` refuses."""
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else compat.sign(x)


def flip(x: Array, /, **options: Any) -> Array:
    return _by_bits(compat.flip, x, **options)


def tril(x: Array, /, **options: Any) -> Array:
    return _by_bits(compat.tril, x, **options)


def triu(x: Array, /, **options: Any) -> Array:
    return _by_bits(compat.triu, x, **options)


def matmul(x1: Array, x2: Array, /, **options: Any) -> Array:
    if not _on_gpu(x1) or inexact(x1) or inexact(x2):
        return compat.matmul(x1, x2, **options)
    return integer_matmul(x1, x2)  # neither cuBLAS nor MPS has one


def asarray(obj: Any, /, **options: Any) -> Array:
    """Keeps a tensor's gradient, which torch 2.6's own `asarray` drops."""
    if isinstance(obj, torch.Tensor) and obj.requires_grad and "requires_grad" not in options:
        return obj.to(options.get("device"), options.get("dtype"), copy=bool(options.get("copy")))
    return compat.asarray(obj, **options)


def or_on_the_cpu(f: Callable[..., Any], x: Array, /, *others: Any, **options: Any) -> Any:
    """Call a factorisation, on the CPU if MPS lacks it, as it does `eigh` and `eig`."""
    if getattr(x, "is_mps", False) is not True:
        return f(x, *others, **options)
    with contextlib.suppress(NotImplementedError):
        return f(x, *others, **options)
    moved = (other.cpu() if isinstance(other, torch.Tensor) else other for other in others)
    result = f(x.cpu(), *moved, **options)
    if isinstance(result, torch.Tensor):
        return result.to(x.device)
    return type(result)([part.to(x.device) for part in result])


def _on_any_device(name: str) -> Callable[..., Any]:
    function = getattr(compat.linalg, name)

    @functools.wraps(function)
    def anywhere(x: Array, /, *others: Any, **options: Any) -> Any:
        return or_on_the_cpu(function, x, *others, **options)

    anywhere.__module__, anywhere.__qualname__ = __name__, f"xp.linalg.{name}"
    return anywhere


def _promoting_only_if_needed(name: str) -> Callable[..., Array]:
    """Make an arithmetic function skip array-api-compat's slow promotion where dtypes agree."""
    direct, promoting = getattr(torch, name), getattr(compat, name)

    @functools.wraps(promoting)
    def function(x1: Any, x2: Any, /, **options: Any) -> Array:
        alike = type(x1) is type(x2) is torch.Tensor and x1.dtype is x2.dtype
        return direct(x1, x2) if alike and not options else promoting(x1, x2, **options)

    function.__module__, function.__qualname__ = __name__, f"xp.{name}"
    return function


def _naming_its_axes(name: str) -> Callable[..., Array]:
    """`max` or `min`, which torch's exporter to ONNX takes only with its axes named."""
    reduce = getattr(compat, name)

    @functools.wraps(reduce)
    def function(x: Array, /, *, axis: Any = None, keepdims: bool = False) -> Array:
        if axis is None and torch.compiler.is_compiling():
            axis = tuple(range(x.ndim))
        return reduce(x, axis=axis, keepdims=keepdims)

    function.__module__, function.__qualname__ = __name__, f"xp.{name}"
    return function


_ARITHMETIC = "add", "subtract", "multiply", "divide"
_FACTORISING = "cholesky det eig eigh eigvals eigvalsh pinv qr slogdet solve svd svdvals"
_LINALG = {name: _on_any_device(name) for name in _FACTORISING.split()}
_CORRECTED = argsort, flip, matmul, sign, sort, take, take_along_axis, tril, triu
xp = amended(
    compat,
    {
        **{function.__name__: function for function in _CORRECTED},
        **{name: _promoting_only_if_needed(name) for name in _ARITHMETIC},
        **{name: _naming_its_axes(name) for name in ("max", "min")},
        "linalg": amended(compat.linalg, {**_LINALG, "matmul": matmul}),
        "moveaxis": torch.movedim,  # `torch.vmap` has no rule for its alias
    },
)
if older(torch, "2.13"):
    xp.asarray = asarray


def _take_numpy_scalars(module: Any, path: str, names: str) -> None:
    """Replace these functions of `xp` or `xp.linalg` by ones that take NumPy's scalars."""
    for name in names.split():
        function = taking_numpy_scalars(getattr(module, name))
        function.__module__, function.__qualname__ = __name__, f"{path}.{name}"
        setattr(module, name, function)


_take_numpy_scalars(xp, "xp", "all any max mean min prod std sum var")
_take_numpy_scalars(xp, "xp", "expand_dims full squeeze tensordot")
_take_numpy_scalars(xp, "xp", "atan2 copysign hypot logaddexp maximum minimum nextafter")
_take_numpy_scalars(xp.linalg, "xp.linalg", "tensordot vector_norm")

# torch 2.6 has no gradient for `nextafter`, and makes that of `atan2` NaN at 0.
OVERRULED: tuple[str, ...] = ("atan2", "nextafter") if older(torch, "2.13") else ()
OVERRULED += "acosh", "copysign", "cumulative_prod", "det", "floor_divide", "hypot"
"""The primitives whose gradient torch lacks, or has otherwise at a kink or an infinity."""

COMPOSED: tuple[str, ...] = (
    *(f"linalg.{name}" if name == "det" else name for name in OVERRULED),
    *("pow", "remainder", "unique_all", "unique_values"),
    *("arange", "asarray", "full", "full_like", "linspace"),
)
if older(array_api_compat, "1.16"):  # it lacks numbers, negative indices or our kinks in some
    COMPOSED += "atan2", "clip", "logaddexp", "maximum", "minimum", "nextafter", "take"

COMPOSED_FOR_GRADIENTS = ("logaddexp",) if older(torch, "2.14") else ("logaddexp", "clip")
"""In torch 2.16, `clamp` no longer passes the whole gradient of an element that equals a bound."""

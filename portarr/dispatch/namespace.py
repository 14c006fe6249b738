"""The namespace of real arrays: the library's own, with some of its functions replaced."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from portarr.dispatch import routes
from portarr.dispatch.backend import LONG_PRODUCT, LONG_SUM, Array, Backend, Wrapper
from portarr.dispatch.constant_result import constant_result
from portarr.dispatch.device import Device, resolve
from portarr.dispatch.dtypes import HALF, INEXACT, spell
from portarr.dispatch.registry import backend_named, backend_of, find_backend, loaded
from portarr.errors import DeviceError

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The standard's functions that take arrays, made of primitives: "sum", or "linalg.solve"."""

SPECIAL: dict[str, Callable[..., Any]] = {}
"""The functions of `portarr.special`, which take the place of a library's in `xp.special`."""

FROM_ARRAYS: dict[str, Callable[..., Any]] = {}
"""The functions that make an array of numbers, for when arrays are given in place of some. Each
takes one of those arrays first."""

_ADDING = (
    *("sum", "mean", "var", "std", "cumulative_sum"),
    *("linalg.vector_norm", "linalg.matrix_norm", "vecdot", "linalg.vecdot"),
)
PYTHONS_NUMBERS = frozenset({bool, int, float, complex})
_DOUBLED = {"float32": "float64", "complex64": "complex128"}
_TAKE_A_DEVICE = (
    *("arange", "asarray", "astype", "eye", "from_dlpack", "linspace"),
    *(name + like for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")),
    *("fft.fftfreq", "fft.rfftfreq"),
)


def amended(library: Any, functions: Mapping[str, Any]) -> Any:
    """A namespace that has these functions, and the library's other names.

    It goes by the library's name, by which array-api-compat and its users know a namespace.
    """
    module = ModuleType(getattr(library, "__name__", "extension"))

    def others(name: str) -> Any:
        if name.startswith("__") and not name.startswith(("__array_", "__version")):
            raise AttributeError(name)
        return vars(module).setdefault(name, getattr(library, name))

    # Copied, since a compiler that traces Python may not follow a module's `__getattr__`.
    public = {name: value for name, value in vars(library).items() if not name.startswith("_")}
    vars(module).update(public, **functions, __getattr__=others, __dir__=library.__dir__)
    return module


def place_on(backend: Backend, device: Any) -> str:
    """The place that a `device=` argument of one of this backend's functions means."""
    if not isinstance(device, Device) and (place := backend.parse(device)) is not None:
        return place
    found, place = resolve(device)
    if found is not backend:
        raise DeviceError(
            f"{backend.name}'s namespace cannot make an array on {device}; use to_device"
        )
    return place


def _taking_devices(backend: Backend, create: Callable[..., Any]) -> Callable[..., Any]:
    """`create`, whose `device=` argument may also be one of portarr's devices."""

    @functools.wraps(create)
    def created(*args: Any, **options: Any) -> Any:
        if "device" in options and isinstance(options["device"], Device):
            options["device"] = backend.native_device(place_on(backend, options["device"]))
        return create(*args, **options)

    return created


def _in_place_of(
    backend: Backend, theirs: Any, ours: Callable[..., Any], when: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """`ours`, for the calls that the standard defines and `when` picks; `theirs` for others."""

    @functools.wraps(theirs if when else ours)
    def function(*args: Any, **options: Any) -> Any:
        wanted = not backend.follows_python() and (when is None or when(*args, **options))
        if wanted and _backends(*args, *options.values()) == {backend}:
            with contextlib.suppress(TypeError, AttributeError):
                return ours(*args, **options)
        return theirs(*args, **options)

    return function


def _arrays(values: Sequence[Any]) -> Iterator[Array]:
    """The arrays among some values, and in their nested lists."""
    if not PYTHONS_NUMBERS.issuperset(map(type, values)):
        for x in values:
            yield from _arrays(x) if type(x) in (list, tuple) else [x] * bool(find_backend(x))


def _backends(*args: Any) -> set[Backend]:
    return {
        getattr(backend, "inner", backend)
        for backend in map(find_backend, _arrays(args))
        if backend
    }


def _is_half(dtype: Any) -> bool:
    return dtype is not None and getattr(dtype, "itemsize", 2) == 2 and spell(dtype) in HALF


def dtype_for_sum(backend: Backend, function: str, x: Array, axis: Any) -> str | None:
    """The wider dtype in which a function must add along some axes of `x`, if it needs one."""
    shape = x.shape
    if not math.prod(shape) > LONG_SUM:
        return None
    wider = _DOUBLED.get(backend.dtype_name(x))
    listed = range(len(shape)) if axis is None else axis if type(axis) is tuple else [axis]
    axes = sorted(i % len(shape) for i in listed)
    long = wider and math.prod(shape[i] for i in axes) > LONG_SUM and not backend.special(x)
    held = long and backend.adds_in_order(function, x, axes) and backend.place(x) is not None
    return wider if held and wider in backend.dtypes(backend.place(x) or "") else None


def _loses_digits(backend: Backend, name: str) -> Callable[..., bool] | None:
    """The test for the calls in which the library's function would lose digits, if it has any."""
    in_half, adds = name in backend.composed_for_half, name in _ADDING

    def test(*args: Any, **options: Any) -> bool:
        dtypes = [options["dtype"]] if options.get("dtype") is not None else ()
        if in_half and any(map(_is_half, dtypes or [getattr(x, "dtype", None) for x in args])):
            return True
        if name.endswith("vecdot"):
            return _is_long_product(*args, **options)
        if not (adds and args and find_backend(args[0]) is backend):
            return False
        axis = options.get("axis", args[1] if args[1:] else None)
        return isinstance(axis, int | np.integer | tuple | None) and bool(
            dtype_for_sum(backend, name, args[0], axis)
        )

    return test if in_half or adds else None


def _is_followed(*args: Any, **options: Any) -> bool:
    return any(backend_of(x).may_have_gradient(x) for x in _arrays(args))


def _is_long_product(x1: Any, *args: Any, axis: int = -1, **options: Any) -> bool:
    return bool(find_backend(x1)) and -x1.ndim <= axis < x1.ndim and x1.shape[axis] > LONG_PRODUCT


def _from_arrays(backend: Backend, name: str, theirs: Any) -> Callable[..., Any]:
    """A function such as `linspace`, which a library would not differentiate by its numbers."""

    def given(*args: Any, **options: Any) -> Array:
        skipped = name == "full_like" or (name == "asarray" and args and find_backend(args[0]))
        values = _arrays([*args[bool(skipped) :], *options.values()])
        return next((x for x in values if spell(x.dtype) in INEXACT), None)

    def ours(*args: Any, **options: Any) -> Array:
        return FROM_ARRAYS[name](given(*args, **options), *args, **options)

    return _in_place_of(backend, theirs, ours, lambda *a, **k: given(*a, **k) is not None)


def _corrected(backend: Backend, library: Any, prefix: str = "") -> Any:
    functions: dict[str, Any] = {}
    for whole in dict.fromkeys((*FUNCTIONS, *_TAKE_A_DEVICE)):
        name = whole.rpartition(".")[2]
        if whole != prefix + name:
            continue
        corrected: Any = getattr(library, name, None)
        theirs = corrected
        if theirs is None:
            functions |= {name: FUNCTIONS[whole]} if whole in FUNCTIONS else {}
            continue
        if whole in _TAKE_A_DEVICE:
            corrected = _taking_devices(backend, theirs)
        if whole in backend.composed and whole in FROM_ARRAYS:
            corrected = _from_arrays(backend, whole, corrected)
        elif whole in backend.composed:
            corrected = _in_place_of(backend, corrected, FUNCTIONS[whole])
        elif whole in backend.composed_for_gradients:
            corrected = _in_place_of(backend, corrected, FUNCTIONS[whole], _is_followed)
        elif loses_digits := _loses_digits(backend, whole):
            corrected = _in_place_of(backend, corrected, FUNCTIONS[whole], loses_digits)
        if corrected is not theirs:  # under a name by which `pickle` finds it again
            corrected.__module__, corrected.__qualname__ = __name__, f"_of_{backend.name}.{whole}"
            functions[name] = corrected
    for name in () if prefix else ("linalg", "fft"):
        if extension := getattr(library, name, None):
            functions[name] = _corrected(backend, extension, f"{name}.")
    if not prefix:
        functions["special"] = amended(getattr(library, "special", ModuleType("special")), SPECIAL)
    return amended(library, functions)


_built: dict[str, Any] = {}


@constant_result
def _build(name: str) -> None:
    if name not in _built:
        _built.setdefault(name, _corrected(loaded[name], loaded[name].xp))


def namespace_of(backend: Backend) -> Any:
    """What `portarr.namespace` gives: `backend.xp`, with portarr's functions for those that it
    lacks or gets wrong, and in which `device=` takes portarr's devices too.
    """
    if isinstance(backend, Wrapper):
        return backend.xp
    _build(backend.name)
    if routes.traps and (trap := routes.trap()):
        return trap.namespace(_built[backend.name])
    return _built[backend.name]


def __getattr__(name: str) -> Any:
    backend = backend_named(name.removeprefix("_of_")) if name.startswith("_of_") else None
    if backend is None:
        raise AttributeError(name)
    return namespace_of(backend)

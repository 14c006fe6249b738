"""Comparing trees of arrays, on any devices."""

import enum
import reprlib
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import portarr as pa
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX, INTEGER
from portarr.dispatch.nodes import NodeKind
from portarr.dispatch.registry import find_backend
from portarr.plugin import Host, dtype_of
from portarr.tree.classify import action_of
from portarr.tree.kinds import OPAQUE, Sealed
from portarr.tree.path import Path, quoted
from portarr.tree.walk import walk

_TOLERANCE = {
    "float16": 2e-3,
    "bfloat16": 2e-2,
    "float32": 1e-5,
    "complex64": 1e-5,
    "float64": 1e-10,
    "complex128": 1e-10,
}
_MISSING = object()
_NUMBERS = bool, int, float, complex, np.number, np.bool_, ml_dtypes.bfloat16


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_dtype: bool = False,
    check_device: bool = False,
    check_ties: bool = False,
    note: str = "",
) -> None:
    """Assert that two trees have the same paths and shapes, and close values.

    Close is `abs(a - e) <= atol + rtol * abs(e)`. Both default to what suits the dtype in `actual`
    (0 for integers), so `expected` may be a float64 oracle on the host, or nested lists. NaN equals
    NaN. Strings and None must be equal. `note` is added to the message, which names the path.

    >>> assert_close({"w": np.float32([0.1, np.nan])}, {"w": [0.1, np.nan]})
    >>> assert_close({"w": np.zeros(2)}, {"w": np.zeros(3)})
    Traceback (most recent call last):
    AssertionError: at 'w': has shape (2,), expected (3,)
    """
    __tracebackhide__ = True
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not value >= 0:
            raise pa.ArgumentError(f"{name} must be 0 or more, not {value!r}")
    faults = []
    for keys, a, e in _pairs(actual, expected, (), {}):
        if not (_is_numeric(a) and (_is_numeric(e) or _is_literal(e))):
            fault = _unequal(a, e)
        elif check_device and _device(a) != _device(e):
            fault = f"is on {_device(a)}, expected {_device(e)}"
        elif check_dtype and _dtype(a) != _dtype(e):
            fault = f"has dtype {_dtype(a)}, expected {_dtype(e)}"
        else:
            fault = _far(_host(a), _host(e), rtol, atol)
        if fault:
            faults.append(f"at {quoted(Path(keys))}: {fault}")
    if check_ties and (ours := _ties(actual)) != (theirs := _ties(expected)):
        faults.append(f"the tied paths are {ours}, expected {theirs}")
    if faults:
        more = [f"and {len(faults) - 10} more"] * (len(faults) > 10)
        raise AssertionError("\n".join([*faults[:10], *more, note]).rstrip())


def _children(x: Any) -> dict[str, Any] | None:
    kind = action_of(x)
    if kind is OPAQUE or not isinstance(kind, NodeKind) or isinstance(kind, Sealed):
        return None
    _, keys, values = kind.split(x)
    return dict(zip(map(str, keys), values, strict=True))


def _pairs(
    a: Any, e: Any, keys: tuple[str, ...], seen: dict[tuple[int, int], Any]
) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """The values that face each other. Unlike in `fmap`, None stands for nothing but None."""
    ours, theirs = _children(a), _children(e)
    if ours is None or theirs is None:
        yield keys, a, e
    elif (id(a), id(e)) not in seen:
        seen[id(a), id(e)] = a, e
        # A dict can stand for the arrays of an object, without the object's other attributes.
        exact = isinstance(a, dict | list | tuple) and isinstance(e, dict | list | tuple)
        for key in ours | theirs:
            pair = ours.get(key, _MISSING), theirs.get(key, _MISSING)
            if exact or (key in ours and key in theirs) or pa.leaves(pair):
                yield from _pairs(*pair, (*keys, key), seen)


def _is_numeric(x: Any) -> bool:
    return isinstance(x, _NUMBERS) or find_backend(x) is not None


def _is_literal(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_is_literal, x))
    return isinstance(x, _NUMBERS)


def _unequal(a: Any, e: Any) -> str | None:
    if not pa.leaves([a, e]):
        # Functions, locks and the like have no value to compare.
        by_identity = type(a) is type(e) and type(a).__eq__ is object.__eq__
        if (by_identity and not isinstance(a, enum.Enum | type)) or np.all(a == e):
            return None
    return f"{_describe(a)}, expected {_describe(e)}"


def _describe(x: Any) -> str:
    if x is _MISSING:
        return "nothing"
    if find_backend(x):
        return f"an array of shape {tuple(x.shape)}"
    return reprlib.repr(x) if _children(x) is None else f"a {type(x).__name__}"


def _device(x: Any) -> str:
    return array_device(x) if find_backend(x) else "numpy"


def _dtype(x: Any) -> str:
    return dtype_of(x) if find_backend(x) else np.asarray(x).dtype.name


def _host(x: Any) -> Host:
    return np.asarray(pa.to_device(x, "numpy") if find_backend(x) else x)


def _far(a: Host, e: Host, rtol: float | None, atol: float | None) -> str | None:
    if a.shape != e.shape:
        return f"has shape {a.shape}, expected {e.shape}"
    default = _TOLERANCE.get(a.dtype.name, 0)
    rtol, atol = (default if given is None else given for given in (rtol, atol))
    names = {a.dtype.name, e.dtype.name}
    with np.errstate(all="ignore"):
        if names <= INTEGER:  # as Python's integers, since float64 rounds them above 2**53
            a, e = a.astype(object), e.astype(object)
            error = np.asarray(abs(a - e), np.float64)
            wrong = error > atol + rtol * np.asarray(abs(e), np.float64)
        else:
            a, e = (x.astype(np.complex128 if names & COMPLEX else np.float64) for x in (a, e))
            error = np.abs(a - e)
            wrong = ~np.isclose(a, e, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    worst = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, error, -1)), a.shape)))
    return (
        f"{wrong.sum()} of {a.size} values differ; the worst is at {worst}: {a[worst]}, "
        f"expected {e[worst]} (rtol={rtol:g}, atol={atol:g})"
    )


def _ties(tree: Any) -> list[list[str]]:
    paths: dict[int, list[str]] = {}
    for path, leaf in walk(tree).occurrences():
        paths.setdefault(leaf, []).append(str(path))
    return sorted(sorted(group) for group in paths.values() if len(group) > 1)

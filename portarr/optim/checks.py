"""Checking one parameter's gradient and state."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import COMPLEX, INEXACT, wide_dtype
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, DeviceError
from portarr.optim.rule import Rule
from portarr.optim.start import initial
from portarr.optim.state import Entry, Form
from portarr.tree.path import quoted


def as_gradient(path: str, x: Array, dx: Any) -> Array:
    """`dx` as an array that fits the parameter `x`."""
    backend = backend_of(x)
    # NumPy's arithmetic turns a 0-d array into a scalar.
    if isinstance(dx, np.number | float | complex) and x.ndim == 0:
        dtype = wide_dtype(dtype_of(x))
        if dtype in COMPLEX or not np.iscomplexobj(dx):
            return backend.full(x, (), dtype, np.asarray(dx).item())
    where = f"the gradient at {quoted(path)}"
    if (holder := find_backend(dx)) is None:
        raise ArgumentTypeError(f"{where} must be an array or None, not a {type(dx).__name__}")
    if special := holder.special(dx):
        raise ArgumentTypeError(f"{where} is {special}")
    if tuple(dx.shape) != tuple(x.shape):
        raise ArgumentError(
            f"{where} has shape {tuple(dx.shape)} but its parameter has {tuple(x.shape)}; "
            "gradients are never broadcast"
        )
    if _elsewhere(x, dx):
        raise DeviceError(
            f"{where} is on {array_device(dx)} but its parameter is on {array_device(x)}; "
            "move it with to_device"
        )
    if dtype_of(dx) in COMPLEX and dtype_of(x) not in COMPLEX:
        raise ArgumentTypeError(f"{where} is complex but its parameter is not; pass its real part")
    return dx


def _elsewhere(x: Array, other: Array) -> bool:
    """Whether two arrays are on different devices. A traced one goes with any of its backend's."""
    backend = backend_of(x)
    if backend_of(other) is not backend:
        return True
    return len({backend.place(x), backend.place(other)} - {None}) > 1


def check_row(entry: Entry, x: Array, dx: Any, *state: Any) -> None:
    """Raise unless this parameter can take a step."""
    path = quoted(entry.path)
    if tuple(x.shape) != entry.shape:
        raise ArgumentError(
            f"the parameter at {path} has shape {tuple(x.shape)} but had {entry.shape} at setup; "
            "call setup again"
        )
    if dtype_of(x) not in INEXACT:
        raise ArgumentTypeError(
            f"the parameter at {path} is {dtype_of(x)} now, and cannot train; cast it back to a "
            "floating dtype"
        )
    for array in state:
        if not find_backend(array):
            found = type(array).__name__
            raise ArgumentTypeError(f"optimiser state at {path} holds a {found}, not an array")
        if _elsewhere(x, array):
            raise DeviceError(
                f"optimiser state at {path} is on {array_device(array)} but its parameter is on "
                f"{array_device(x)}; move both with to_device((state, params), ...)"
            )
    as_gradient(entry.path, x, dx)


def check_state_shapes(entry: Entry, rule: Rule, x: Array, state: Sequence[Array]) -> None:
    """Raise if some state array has another shape than the rule would give it."""
    form, fresh = initial(rule, x)
    for have, need in zip(state, fresh, strict=True) if form == entry.form else ():
        if tuple(have.shape) != tuple(need.shape):
            raise ArgumentError(
                f"optimiser state at {quoted(entry.path)} has shape {tuple(have.shape)} where "
                f"{type(rule).__name__} keeps {tuple(need.shape)} for this parameter; "
                "use the state that was set up for these parameters, or call setup again"
            ) from None


def check_state_suffices(entries: Sequence[Entry], rules: Sequence[Rule]) -> None:
    """Raise unless each entry has all the state arrays that its new rule would make for it."""
    pairs = zip(entries, rules, strict=True)
    examples = {(id(rule), entry.form, len(entry.shape)): (entry, rule) for entry, rule in pairs}
    for entry, rule in examples.values():
        # One element is enough to tell, unless `init` depends on the size.
        with contextlib.suppress(Exception):
            if _covers(entry.form, initial(rule, np.zeros((1,) * len(entry.shape), "f4"))[0]):
                continue
        if not _covers(entry.form, initial(rule, np.zeros(entry.shape, "f4"))[0]):
            raise ArgumentError(
                f"{rule!r} needs state arrays that {quoted(entry.path)} was not set up with; "
                "call setup with it"
            )


def _covers(have: Form, need: Form) -> bool:
    """Whether a state of the form `have` has an array wherever one of the form `need` does."""
    if type(have) is tuple and type(need) is tuple:
        return len(have) >= len(need) and all(map(_covers, have[1:], need[1:]))
    return need is None or have == need

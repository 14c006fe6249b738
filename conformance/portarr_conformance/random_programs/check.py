"""Making a seed's program, comparing a device's results with torch's, and shrinking a failure."""

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Collection
from typing import Any

import numpy as np

import portarr as pa
from portarr.plugin import FLOATING, Host
from portarr_conformance.random_programs import reference
from portarr_conformance.random_programs.draft import Draft
from portarr_conformance.random_programs.kinds import KINDS
from portarr_conformance.random_programs.source import Source

_ERRORS = {"bfloat16": 2.0**-6, "float16": 2.0**-9, "float32": 2.0**-16, "float64": 2.0**-40}
"""The relative error that a statement may have in each dtype, the coarsest first."""
_UNDERFLOWS = 1e-100, 1e-33, 1e-40
"""Sizes below which an error is absolute: none, and as in float32 without or with subnormals."""
_ROUNDINGS = 48
"""How many ways of rounding are tried on a result that seems wrong."""


def program(seed: int, dtypes: Collection[str]) -> Source:
    """The program of a seed, for a device with these dtypes."""
    source = Draft(seed, dtypes, KINDS).finished()
    if source.differentiated and not _is_moderate(reference.expected(source)):
        return dataclasses.replace(source, differentiated=False).pruned()
    return source


def _is_moderate(results: list[Host]) -> bool:
    return all(np.all(np.abs(y) < 10_000) for y in results if y.dtype.kind == "f")


def compiled(source: Source) -> Any:
    """The program as a compiled function."""
    names = {"pa": pa}
    exec(source.function, names)
    return eval(source.transformed, names)


def arguments_on(device: Any, source: Source) -> Any:
    return pa.to_device(reference.evaluated(source.arguments, "arguments"), device)


def _results(f: Any, source: Source, device: Any) -> list[Host]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the loss does not depend")
        results = f(*arguments_on(device, source))
    if source.differentiated:
        (_, outputs), gradients = results
        results = [*outputs, *gradients]
    return pa.to_device(results, "numpy")


def fault(source: Source, device: Any) -> str | None:
    """What is wrong with the program's results on a device, if anything is."""
    f = compiled(source)
    try:
        found, again = (_results(f, source, device) for _ in range(2))
    except Exception as error:
        return f"it raised {type(error).__name__}: {error}"
    named = {str(y): y for y in source.outputs}
    named |= {f"the gradient of {x}": x for x in source.parameters[0] if source.differentiated}
    for (name, x), y, repeated in zip(named.items(), found, again, strict=True):
        if (y.shape, y.dtype.name) != (x.shape, x.dtype):
            return f"{name} is {y.dtype} of shape {y.shape}, and not {x.dtype} of shape {x.shape}"
        if y.tobytes() != repeated.tobytes():
            return f"{name} is different in a second call"
    expected = [y.astype(np.float64) for y in reference.expected(source)]
    wrong = _beyond_rounding(source, found, expected)
    for name, flags, y, exact in zip(named, wrong, found, expected, strict=True):
        if flags.any():
            at = tuple(np.argwhere(flags)[0].tolist())
            return (
                f"{name} has {flags.sum()} of {flags.size} elements wrong; at {at} it is {y[at]}, "
                f"and torch gives {exact[at]}"
            )
    return None


def _beyond_rounding(source: Source, found: list[Host], expected: list[Host]) -> list[Host]:
    """Which elements are further from torch's than rounding can take them.

    How far that is shows when torch's own statements are rounded coarsely, in several ways. It
    covers the digits that a sum cancels, and the near ties that may go either way.
    """
    text = source.arguments + source.function
    error = next((own for dtype, own in _ERRORS.items() if re.search(rf"\b{dtype}", text)), 1e-30)
    pairs = [*zip(found, expected, strict=True)]
    gaps = [abs(y.astype(np.float64) - exact) for y, exact in pairs]
    least = 1 if error > 1e-3 else 8  # a sum inside one operation may cancel to 0
    allowed = [error * (least + abs(exact)) * (y.dtype.name in FLOATING) for y, exact in pairs]
    for seed in range(_ROUNDINGS + 1):
        wrong = [~(gap <= most) for gap, most in zip(gaps, allowed, strict=True)]
        if seed == _ROUNDINGS or not any(map(np.any, wrong)):
            break
        floor = 1 if seed & 2 else _UNDERFLOWS[seed // 4 % len(_UNDERFLOWS)]
        rounding = reference.Rounding(error, floor, bool(seed & 1), seed)
        moved = zip(allowed, reference.expected(source, rounding), expected, strict=True)
        allowed = [np.fmax(most, 3 * abs(y - exact)) for most, y, exact in moved]
    return wrong


def _shrunk(source: Source, device: Any, found: str) -> tuple[Source, str]:
    for simpler in source.simpler():
        own = None
        with contextlib.suppress(Exception):  # a new input may not suit what uses it
            own = _is_moderate(reference.expected(simpler)) and fault(simpler, device)
        if own and own.startswith("it raised") == found.startswith("it raised"):
            return _shrunk(simpler, device, own)
    return source, found


def failure(seed: int, device: Any) -> str | None:
    """None if a seed's program is right on a device; else the smallest part of it that is wrong."""
    source = program(seed, pa.Device(device).dtypes)
    found = fault(source, device)
    if found is None and source.differentiated and seed % 3 == 0:
        found = fault(source := dataclasses.replace(source, compiled_first=True), device)
    if found is None:
        return None
    source, found = _shrunk(source, device, found)
    return f"# seed {seed}: {found}\n{source.script(str(device))}"

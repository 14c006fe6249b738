"""Plain values as JSON. Decoding makes only the fixed set of types named here."""

import datetime
import enum
import pathlib
import random
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from portarr.dispatch.dtypes import DTYPES, host_dtype


class Unstorable(Exception):
    """The value is none of the types that a checkpoint holds."""


@dataclass(frozen=True)
class Member:
    """A stored member of an enum, whose class only `like` can supply."""

    value: Any


_TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date}
_BITS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def is_program(x: Any) -> bool:
    """Whether `x` is a function, a class or a module, which no one expects a file to hold."""
    return callable(x) or isinstance(x, types.ModuleType)


def encode(x: Any) -> Any:
    """None, booleans, integers and strings as themselves; anything else as `[tag, ...]`."""
    if isinstance(x, enum.Enum):
        return ["member", encode(x.value)]
    if isinstance(x, np.generic) and x.dtype.name in DTYPES:
        return ["scalar", x.dtype.name, encode(x.item())]
    if isinstance(x, np.generic | np.ndarray) and x.dtype.kind in "USMmOu":
        items = x.astype(np.int64) if x.dtype.kind in "Mm" else x
        shape = None if isinstance(x, np.generic) else x.shape
        return ["items", x.dtype.str, shape, [encode(item) for item in items.ravel().tolist()]]
    if x is None or isinstance(x, int | str):
        return x
    if isinstance(x, float):
        return ["float", float.__repr__(x)]
    if isinstance(x, complex):
        return ["complex", repr(x.real), repr(x.imag)]
    if isinstance(x, bytes):
        return ["bytes", x.hex()]
    if isinstance(x, tuple):
        return ["values", *map(encode, x)]
    if isinstance(x, range):
        return ["range", x.start, x.stop, x.step]
    if isinstance(x, pathlib.PurePath):
        return ["path", str(x)]
    if type(x) in _TIMES.values():
        return [type(x).__name__, x.isoformat()]
    if type(x) is random.Random:
        return ["random", encode(x.getstate())]
    if type(x) is np.random.RandomState:
        return ["random-state", _listed(x.get_state(legacy=False))]
    if type(x) is np.random.Generator:
        seeds = getattr(x.bit_generator.seed_seq, "state", None)  # what `spawn` draws on
        return ["generator", _listed(x.bit_generator.state), _listed(seeds)]
    raise Unstorable


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        if state.get("bit_generator", _BITS[0]) not in _BITS:
            raise Unstorable
        return {key: _listed(value) for key, value in state.items()}
    if isinstance(state, tuple | list):
        return [_listed(value) for value in state]
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _bit_generator(state: dict[str, Any], seeds: dict[str, Any] | None = None) -> Any:
    # NumPy indexes its buffers with these positions unchecked.
    positions = 0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4
    if (
        state["bit_generator"] not in _BITS
        or not positions
        or (seeds or {}).get("pool_size", 0) > 1024
    ):
        raise ValueError("a random generator's state is not valid")
    bits = getattr(np.random, state["bit_generator"])(np.random.SeedSequence(**seeds or {}))
    bits.state = state
    return bits


def _random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_bit_generator(state))
    generator.set_state(state)
    return generator


def _random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(decode(state))
    return generator


def _items(dtype: str, shape: list[int] | None, items: list[Any]) -> Any:
    array = np.empty(len(items), np.int64 if np.dtype(dtype).kind in "Mm" else dtype)
    for i, item in enumerate(items):
        array[i] = decode(item)
    array = array.astype(dtype, copy=False)
    return array[0] if shape is None else array.reshape(shape)


def _scalar(dtype: str, value: Any) -> Any:
    if dtype not in DTYPES:
        raise ValueError(f"{dtype!r} is not a dtype")
    return host_dtype(dtype).type(decode(value))


_DECODERS: dict[str, Callable[..., Any]] = {
    "member": lambda value: Member(decode(value)),
    "scalar": _scalar,
    "items": _items,
    "float": float,
    "complex": lambda real, imag: complex(float(real), float(imag)),
    "bytes": bytes.fromhex,
    "values": lambda *items: tuple(map(decode, items)),
    "range": range,
    "path": pathlib.Path,
    "random": _random,
    "random-state": _random_state,
    "generator": lambda state, seeds: np.random.Generator(_bit_generator(state, seeds)),
    **{name: cls.fromisoformat for name, cls in _TIMES.items()},
}


def decode(entry: Any) -> Any:
    """The inverse of `encode`."""
    if entry is None or isinstance(entry, int | str):
        return entry
    tag, *fields = entry
    return _DECODERS[tag](*fields)

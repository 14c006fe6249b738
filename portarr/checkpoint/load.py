"""`load`."""

import os
from collections.abc import MutableMapping
from typing import Any, TypeVar, overload

import numpy as np

from portarr.checkpoint.file import Reader, Tensor, reading
from portarr.checkpoint.lookup import Lookup, match_arrays
from portarr.checkpoint.match import Match
from portarr.checkpoint.save import file_path
from portarr.checkpoint.table import Stored, plain, skeleton
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import array_device, device_at, resolve
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.registry import HOST, backend_of
from portarr.dispatch.routes import left_behind
from portarr.errors import DeviceError, warn
from portarr.transfer.array import held_as, move
from portarr.transfer.tree import check_pins, narrowing_warning
from portarr.tree.flat import Flat
from portarr.tree.path import listed, quoted
from portarr.tree.walk import walk

T = TypeVar("T")
Place = tuple[Backend, str]


@overload
def load(path: str | os.PathLike[str], like: None = None, *, device: Any = None) -> Any: ...
@overload
def load(path: str | os.PathLike[str], like: T, *, device: Any = None) -> T: ...
def load(path: str | os.PathLike[str], like: Any = None, *, device: Any = None) -> Any:
    """Read a checkpoint, or any safetensors file. Nothing that the file names is imported or run.

    With `like`, the result has its classes and functions and the file's arrays and plain values.
    Arrays keep the file's dtypes and go to `device`, else to where `like`'s are, else to NumPy.

    >>> import tempfile, torch, portarr as pa
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pa.save(f"{folder}/run.safetensors", {"w": np.ones(2, np.float32), "step": 7})
    ...     load(f"{folder}/run.safetensors", like={"w": torch.zeros(2), "step": 0})
    {'w': tensor([1., 1.]), 'step': 7}
    """
    target = None if device is None else resolve(device)
    with reading(file_path(path)) as reader:
        file, arrays = skeleton(reader), _Arrays(reader)
        if like is None:
            tree = plain(file, [arrays.get(x, target or resolve(HOST)) for x in file.leaves])
        else:
            tree = _fill(walk(like), file, arrays, target)
    if arrays.narrowed:
        warn(narrowing_warning(list(arrays.narrowed), next(iter(arrays.narrowed.values()))))
    return tree


class _Arrays:
    """A file's arrays, each read once for each device, and moved there before the next is read."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.narrowed: dict[str, str] = {}
        self._made: dict[tuple[Tensor, Place], Array] = {}

    def get(self, stored: Stored, target: Place) -> Array:
        key = stored.tensor, target
        if key not in self._made:
            self._made[key] = self._make(stored, *target)
        return self._made[key]

    def _make(self, stored: Stored, backend: Backend, place: str) -> Array:
        name, device = stored.tensor.name, device_at(backend, place)
        host = self.reader.read(stored.tensor)
        if stored.paired:
            host = host.view(np.complex128).reshape(stored.shape)
        have = host.dtype.name
        dtype = held_as(have, backend.dtypes(place))
        if dtype is None:
            raise self.reader.error(
                f"{name!r} is {have}, which {device} does not have; load it to 'numpy' and cast "
                "it with to_device"
            )
        if dtype != have and dtype in INEXACT:
            self.narrowed[name] = device
        try:
            x = move(host, backend, place, dtype, None, fresh=True)
        except DeviceError as error:
            raise self.reader.error(f"{name!r} {error}") from None
        if stored.encoding and stored.encoding[0] == backend.name:
            return backend.decode(stored.encoding[1], x)
        return x

    def equal(self, a: Stored, b: Stored) -> bool:
        return np.array_equal(
            self.reader.read(a.tensor), self.reader.read(b.tensor), equal_nan=True
        )


def _fill(like: Flat, file: Flat, arrays: _Arrays, target: Place | None) -> Any:
    reader, lookup = arrays.reader, Lookup(file)
    matched, problems, unused = match_arrays(like, lookup)
    match = Match(like, lookup)
    if target is not None:
        check_pins(like, target[0])
    problems += match.problems
    # Files from elsewhere often carry buffers that today's version of the model computes.
    if problems or (unused and reader.table is not None):
        problems += [f"{path} is an array in the file but not in like" for path in unused]
        raise reader.error(
            f"it does not match like: {listed(problems, '; ')}. Build like as the saved tree was "
            "built (a torch optimiser has no state until it has taken a step), or leave it out"
        )
    if unused:
        left_behind(f"like has no place for {listed(unused)} in {reader.path}")
    like.report_hidden()

    leaves, arranged = [], {}
    for i, (x, found) in enumerate(zip(like.leaves, matched, strict=True)):
        own, place = backend_of(x), target or resolve(array_device(x))
        if target is None and not own.holds_values(place[1]):
            raise reader.error(f"like is on {array_device(x)}, which holds no values; pass device=")
        if not all(arrays.equal(found[0], other) for other in found[1:]):
            names = " and ".join(repr(stored.tensor.name) for stored in found)
            raise reader.error(f"{names} differ in the file but are one array in like; untie them")
        if not found:
            try:
                leaves.append(move(x, *place, own.dtype_name(x), None))
            except DeviceError as error:
                where = quoted(like.paths[i])
                raise reader.error(f"{where} is not in the file, and like's {error}") from None
            continue
        new = arrays.get(found[0], place)
        if id(new) not in arranged:
            arranged[id(new)] = own.arrange(new, x) if own is place[0] else new
            if found[0].trains is not None:
                place[0].set_trains(arranged[id(new)], found[0].trains)
        leaves.append(arranged[id(new)])

    values = like.filled(leaves)
    like.rebuild(values, match.values, match.extras)
    for slot, extras in match.extras.items():
        node = values[slot]
        for key, value in extras.items():
            (node if isinstance(node, MutableMapping) else vars(node))[key] = value
    return values[0]

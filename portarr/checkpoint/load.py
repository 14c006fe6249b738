"""Reading a checkpoint into a tree, and bringing its arrays to their devices."""

import contextlib
import os
from collections.abc import MutableMapping
from typing import Any, TypeVar, overload

import numpy as np

from portarr.checkpoint.blanks import with_blanks
from portarr.checkpoint.file import Reader, Tensor
from portarr.checkpoint.lookup import Lookup, match_arrays
from portarr.checkpoint.match import Match
from portarr.checkpoint.save import file_path
from portarr.checkpoint.shards import Shards, open_checkpoint
from portarr.checkpoint.table import Stored, plain, skeleton
from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.device import array_device, device_at, resolve
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.nodes import Blank
from portarr.dispatch.registry import HOST, backend_of
from portarr.dispatch.routes import left_behind
from portarr.errors import DeviceError, warn
from portarr.transfer.array import held_as, move
from portarr.transfer.tree import check_pins, host_places, narrowing_warning
from portarr.tree.flat import Flat
from portarr.tree.path import listed, quoted

T = TypeVar("T")
Place = tuple[Backend, str]


@overload
def load(path: str | os.PathLike[str], like: None = None, *, device: Any = None) -> Any: ...
@overload
def load(path: str | os.PathLike[str], like: T, *, device: Any = None) -> T: ...
def load(path: str | os.PathLike[str], like: Any = None, *, device: Any = None) -> Any:
    """Read a checkpoint, any safetensors file, an index of shards or a model's folder.

    Nothing that the file names is imported or run.

    With `like`, the result has its classes and functions and the file's arrays and plain values.
    Arrays keep the file's dtypes and go to `device`, else to where `like`'s are, else to NumPy.

    >>> import tempfile, torch, portarr as pa
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     pa.save(f"{folder}/run.safetensors", {"w": np.ones(2, np.float32), "step": 7})
    ...     load(f"{folder}/run.safetensors", like={"w": torch.zeros(2), "step": 0})
    {'w': tensor([1., 1.]), 'step': 7}
    """
    target = None if device is None else resolve(device)
    with contextlib.closing(open_checkpoint(file_path(path))) as reader:
        file, arrays = skeleton(reader), _Arrays(reader)
        if like is None:
            place = target or resolve(HOST)
            tree = plain(file, [arrays.get(x, place) for x in file.leaves])[0]
        else:
            lookup = Lookup(file)
            tree = _fill(with_blanks(like, lookup), lookup, arrays, target)
    if arrays.narrowed:
        warn(narrowing_warning(list(arrays.narrowed), next(iter(arrays.narrowed.values()))))
    return tree


class _Arrays:
    """A file's arrays, each read once for each device, and moved there before the next is read."""

    def __init__(self, reader: Reader | Shards) -> None:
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
        have = "complex128" if stored.paired else stored.tensor.dtype
        dtype = held_as(have, backend.dtypes(place))
        if dtype is None:
            raise self.reader.error(
                f"{name!r} is {have}, which {device} does not have; load it to 'numpy' and cast "
                "it with to_device(..., dtype='float32')"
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


def _fill(like: Flat, lookup: Lookup, arrays: _Arrays, target: Place | None) -> Any:
    reader = arrays.reader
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
            "built, with the same kind of optimiser, or leave it out"
        )
    if unused:
        left_behind(f"like has no place for {listed(unused)} in {reader.path}")
    if match.kept:
        left_behind(
            f"{reader.path} left out {like.described(sorted(match.kept))}, so each is still like's "
            "own, and may not go with what was loaded; use register_node on its class, or save "
            "it some other way"
        )
    like.report_hidden()

    leaves, arranged = [], {}
    places = _places(like, target, reader)
    for i, (x, found, place) in enumerate(zip(like.leaves, matched, places, strict=True)):
        if not all(arrays.equal(found[0], other) for other in found[1:]):
            names = " and ".join(repr(stored.tensor.name) for stored in found)
            raise reader.error(f"{names} differ in the file but are one array in like; untie them")
        if not found:
            try:
                leaves.append(move(x, *place, dtype_of(x), None))
            except DeviceError as error:
                where = quoted(like.paths[i])
                raise reader.error(f"{where} is not in the file, and like's {error}") from None
            continue
        new = arrays.get(found[0], place)
        if id(new) not in arranged:
            if type(x) is Blank:
                arranged[id(new)] = x.arrange(new) if x.arrange and target is None else new
            else:
                arranged[id(new)] = place[0].arrange(new, x) if backend_of(x) is place[0] else new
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


def _places(like: Flat, target: Place | None, reader: Reader | Shards) -> list[Place]:
    """Where each of like's leaves is loaded to."""
    places = [target] * len(like.leaf_slots) if target else _present_places(like, reader)
    for backend in {backend for backend, _ in places}:
        for i, place in host_places(like, backend).items():
            if places[i][0] is backend:
                places[i] = backend, place
    return places


def _present_places(like: Flat, reader: Reader | Shards) -> list[Place]:
    devices = [x.device if type(x) is Blank else array_device(x) for x in like.leaves]
    places = {device: resolve(device) for device in set(devices) - {None}}
    for device, (backend, place) in places.items():
        if not backend.holds_values(place):
            raise reader.error(f"like is on {device}, which holds no values; pass device=")
    if None in devices:
        if len(others := set(places.values())) > 1:
            where = quoted(like.paths[devices.index(None)])
            raise reader.error(f"like lacks {where}, and is on several devices; pass device=")
        places[None] = others.pop() if others else resolve(HOST)
    return [places[device] for device in devices]

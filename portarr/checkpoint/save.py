"""Writing a tree as a checkpoint: how each array is named and stored."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from portarr.checkpoint.file import CODES, Tensor, write
from portarr.checkpoint.table import Stored, tabulate
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.registry import backend_of
from portarr.dispatch.routes import left_behind
from portarr.errors import ArgumentTypeError, CheckpointError, DeviceError
from portarr.tree.collector import uncollected
from portarr.tree.flat import Flat
from portarr.tree.path import quoted
from portarr.tree.walk import walk


def file_path(path: Any) -> Path:
    """A user's `path` argument as a `Path`, with `~` expanded."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(
            f"path must be a str or a Path, not {type(path).__name__}; it is the first argument"
        )
    return Path(path).expanduser()


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write `tree` to one safetensors file: its arrays, structure, plain values and ties.

    A file already at `path` is replaced only once the new one is whole.

    >>> import tempfile, portarr as pa
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/run.safetensors", {"w": np.ones(2), "step": 7})
    ...     pa.load(f"{folder}/run.safetensors")
    {'w': array([1., 1.]), 'step': 7}
    """
    target = file_path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise CheckpointError(f"cannot save {target}: path must name a file in an existing folder")
    if target.exists() and not target.is_file():
        raise CheckpointError(
            f"cannot save {target}: it is a pipe, a socket or a device, not a regular file, and "
            "saving would replace it; save to a file and copy that"
        )
    flat = walk(tree)
    stored, arrays = _describe(flat, target)

    def table() -> str:
        text, lost = tabulate(flat, stored)
        flat.report_hidden()
        if lost:
            left_behind(f"{target} cannot hold {flat.described(lost)}; load takes each from like")
        return text

    def fetch(tensor: Tensor) -> Host:
        x = arrays[tensor.name]
        backend = backend_of(x)
        try:
            return np.asarray(backend.to_host(x), host_dtype(backend.dtype_name(x)), order="C")
        except DeviceError as error:
            raise CheckpointError(f"cannot save {target}: {tensor.name!r} {error}") from None

    write(target, table, [entry.tensor for entry in stored.values()], fetch)


@uncollected
def _describe(flat: Flat, target: Path) -> tuple[dict[int, Stored], dict[str, Array]]:
    """How each leaf is stored, by slot; and the array to write under each name."""
    stored: dict[int, Stored] = {}
    arrays: dict[str, Array] = {}
    parameters = flat.under("parameter")
    for slot, where, x in zip(flat.leaf_slots, flat.paths, flat.leaves, strict=True):
        backend, encoding = backend_of(x), None
        if (special := backend.special(x)) is not None:
            if (encoded := backend.encode(x)) is None:
                raise CheckpointError(
                    f"cannot save {target}: {quoted(where)} is {special}; make it a plain array"
                )
            encoding, x = (backend.name, encoded[0]), encoded[1]
        if (place := backend.place(x)) is None or not backend.holds_values(place):
            raise CheckpointError(
                f"cannot save {target}: {quoted(where)} has no values; save arrays that hold "
                "data, and do so outside any jit"
            )
        dtype, shape = backend.dtype_name(x), tuple(x.shape)
        if paired := dtype == "complex128":
            dtype, shape = "float64", (*shape, 2)
        if dtype not in CODES:
            raise CheckpointError(
                f"cannot save {target}: a checkpoint holds no {dtype}; cast {quoted(where)} first"
            )
        trains = backend.trains(x) if slot in parameters or not backend.trains(x) else None
        name = where.encode(errors="replace").decode() or "array"
        while name in arrays or name == "__metadata__":
            name += "'"
        arrays[name] = x
        stored[slot] = Stored(Tensor(name, dtype, shape), paired, encoding, trains)
    return stored, arrays

"""The safetensors container, read and written an array at a time, with checksums.

The library checks each header that is read. Its writer and readers are not used: they hold every
array at once, and leave damaged data unnoticed.
"""

import io
import json
import math
import os
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from portarr.dispatch.backend import Host
from portarr.dispatch.dtypes import host_dtype
from portarr.errors import CheckpointError
from portarr.transfer.array import aligned_empty

VERSION = 1
CODES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_DTYPES = {code: name for name, code in CODES.items()}
_HEADER_LIMIT = 100_000_000
_PIECE = 4 << 20


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * host_dtype(self.dtype).itemsize


def _seal(table: str, checksums: str, tensors: Iterable[Tensor]) -> str:
    described = sorted((t.name, CODES[t.dtype], t.shape) for t in tensors)
    return f"{zlib.crc32((table + checksums + json.dumps(described)).encode()):08x}"


def _header(table: str, tensors: list[Tensor], crcs: dict[str, int]) -> bytes:
    checksums = "".join(f"{crcs[name]:08x}" for name in sorted(crcs))
    header: dict[str, Any] = {
        "__metadata__": {
            "portarr.version": str(VERSION),
            "portarr.tree": table,
            "portarr.checksums": checksums,
            "portarr.seal": _seal(table, checksums, tensors),
        }
    }
    offset = 0
    for tensor in tensors:
        span = [offset, offset := offset + tensor.nbytes]
        entry = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        header[tensor.name] = entry
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _through(host: Host, transfer: Callable[[Any], Any], worker: ThreadPoolExecutor) -> int:
    """Read or write the bytes of `host` in pieces, and take their CRC on another thread."""
    data, crc = host.reshape(-1).view(np.uint8).data, 0
    if len(data) < _PIECE // 16:
        transfer(data)
        return zlib.crc32(data)

    def add(piece: memoryview) -> None:
        nonlocal crc
        crc = zlib.crc32(piece, crc)

    step = min(_PIECE, len(data) // 4)
    for start in range(0, len(data), step):
        transfer(data[start : start + step])
        last = worker.submit(add, data[start : start + step])
    last.result()
    return crc


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, or of a link's target, only once it is whole."""
    path = path.resolve()
    temporary = path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, table: str, tensors: list[Tensor], fetch: Callable[[Tensor], Host]) -> None:
    """Write a checkpoint, asking for one C-contiguous array at a time."""
    # The widest first, so that each array is aligned for readers that map the file.
    tensors = sorted(tensors, key=lambda tensor: -host_dtype(tensor.dtype).itemsize)
    crcs = dict.fromkeys((tensor.name for tensor in tensors), 0)
    start = len(_header(table, tensors, crcs))
    if start > _HEADER_LIMIT:
        raise CheckpointError(
            f"cannot save {path}: the tree's paths and plain values take {start:,} bytes, and "
            f"safetensors allows {_HEADER_LIMIT:,}; keep long lists of numbers as arrays"
        )
    with _replacing(path) as file, ThreadPoolExecutor(1) as worker:
        file.seek(start)
        for tensor in tensors:
            crcs[tensor.name] = _through(fetch(tensor), file.write, worker)
        file.seek(0)
        file.write(_header(table, tensors, crcs))


class Reader:
    """An open safetensors file. `table` is None if another tool wrote it."""

    def __init__(self, path: Path, file: io.BufferedReader, worker: ThreadPoolExecutor) -> None:
        self.path, self._file, self._worker = path, file, worker
        lead = file.read(9)
        length = int.from_bytes(lead[:8], "little")
        if lead[8:] != b"{" or length > _HEADER_LIMIT:
            pickled = lead.startswith((b"PK\x03\x04", b"\x80"))
            raise self.error(
                "it is a pickle or a zip archive, as torch.save writes, not a safetensors file; "
                "open it with the tool that wrote it, and save it again"
                if pickled
                else "it is not a safetensors file, or its start is damaged or cut off"
            )
        try:
            with safe_open(path, "numpy"):
                header = json.loads(b"{" + file.read(length - 1))
        except (SafetensorError, ValueError) as error:
            raise self.error(f"it is cut short or damaged ({error})") from None

        metadata = header.pop("__metadata__", None) or {}
        self.tensors: dict[str, Tensor] = {}
        self._offsets: dict[str, int] = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise self.error(f"{name!r} has the dtype {entry['dtype']}, which portarr lacks")
            self.tensors[name] = Tensor(name, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
            self._offsets[name] = 8 + length + entry["data_offsets"][0]
        self.table: str | None = None
        self._crcs: dict[str, str] = {}
        if any(key.startswith("portarr.") for key in metadata):
            self._read_metadata(metadata)

    def _read_metadata(self, metadata: dict[str, str]) -> None:
        version = metadata.get("portarr.version", "")
        if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
            raise self.error(
                f"it has format version {version}, and this portarr reads up to version "
                f"{VERSION}; upgrade to a newer portarr"
            )
        table, checksums = metadata.get("portarr.tree", ""), metadata.get("portarr.checksums", "")
        seal = _seal(table, checksums, self.tensors.values())
        if version != str(VERSION) or metadata.get("portarr.seal") != seal:
            raise self.error("its header is damaged (the checksum does not match)")
        self.table = table
        self._crcs = {
            name: checksums[8 * i : 8 * i + 8] for i, name in enumerate(sorted(self.tensors))
        }

    def error(self, cause: str) -> CheckpointError:
        return CheckpointError(f"cannot load {self.path}: {cause}")

    def read(self, tensor: Tensor) -> Host:
        """The tensor, in memory of its own."""

        def fill(piece: memoryview) -> None:
            if self._file.readinto(piece) != len(piece):
                raise self.error(f"it is cut short, in {tensor.name!r}")

        host = aligned_empty(tensor.shape, tensor.dtype)
        self._file.seek(self._offsets[tensor.name])
        if self.table is None:
            fill(host.reshape(-1).view(np.uint8).data)
        elif f"{_through(host, fill, self._worker):08x}" != self._crcs[tensor.name]:
            raise self.error(
                f"the data of {tensor.name!r} is damaged (its checksum does not match)"
            )
        return host


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    with open(path, "rb") as file, ThreadPoolExecutor(1) as worker:
        yield Reader(path, file, worker)

"""The safetensors container, read and written an array at a time, with checksums.

The safetensors library is not used: it holds every array at once, leaves damaged data unnoticed,
and refuses a whole file for one dtype that it does not know.
"""

import contextlib
import json
import math
import os
import secrets
import shutil
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from queue import SimpleQueue
from typing import Any, BinaryIO, NamedTuple

import ml_dtypes
import numpy as np

from portarr.dispatch.backend import Host
from portarr.dispatch.dtypes import host_dtype
from portarr.errors import CheckpointError
from portarr.transfer.array import aligned_empty

VERSION = 2
"""The newest format. A file is written in version 1 unless its table is too long for that."""
CODES = {
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
"""The dtypes that are written."""
_PACKED = {"float4_e2m1fn": "F4", "float6_e2m3fn": "F6_E2M3", "float6_e3m2fn": "F6_E3M2"}
"""The dtypes that are only read, whose values do not fill a byte."""
_DTYPES = {code: name for name, code in (CODES | _PACKED).items()}
_BITS = {name: ml_dtypes.finfo(host_dtype(name)).bits for name in _PACKED}
_BITS |= {name: 8 * host_dtype(name).itemsize for name in CODES}
HEADER_LIMIT = 100_000_000
_PIECE = 4 << 20


class Tensor(NamedTuple):
    name: str
    dtype: str
    """The dtype's name, or else the file's code for a dtype that cannot be read."""
    shape: tuple[int, ...]

    @property
    def bits(self) -> int:
        return math.prod(self.shape) * _BITS[self.dtype]


def _seal(table: str, checksums: str, tensors: Iterable[Tensor]) -> str:
    described = sorted((t.name, CODES.get(t.dtype), t.shape) for t in tensors)
    return f"{zlib.crc32((table + checksums + json.dumps(described)).encode()):08x}"


def _entries(tensors: list[Tensor]) -> str:
    """The header's entries for these tensors, each after a comma."""
    entries, offset = [], 0
    for tensor in tensors:
        span = f"{offset},{(offset := offset + tensor.bits // 8)}"
        entries.append(
            f',{json.dumps(tensor.name)}:{{"dtype":"{CODES[tensor.dtype]}",'
            f'"shape":[{",".join(map(str, tensor.shape))}],"data_offsets":[{span}]}}'
        )
    return "".join(entries)


def _header(version: int, tree: str, checksums: str, seal: str, entries: str) -> bytes:
    metadata = {
        "format": "pt",  # transformers 4 wants to be told, and converts the layout of any other
        "portarr.version": str(version),
        "portarr.tree": tree,
        "portarr.checksums": checksums,
        "portarr.seal": seal,
    }
    text = f'{{"__metadata__":{json.dumps(metadata, separators=(",", ":"))}{entries}}}'.encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _through(host: Host, transfer: Callable[[Any], Any]) -> str:
    """Read or write the bytes of `host` in pieces, and take their CRC on another thread."""
    data, crc = host.reshape(-1).view(np.uint8).data, 0
    if len(data) < _PIECE // 4:
        transfer(data)
        return f"{zlib.crc32(data):08x}"
    pieces: SimpleQueue[memoryview | None] = SimpleQueue()

    def add() -> None:
        nonlocal crc
        while (piece := pieces.get()) is not None:
            crc = zlib.crc32(piece, crc)

    # Once Python is exiting, an executor takes no work, and a thread may not start.
    worker, finish = threading.Thread(target=add, daemon=True), add
    step = min(_PIECE, len(data) // 4)
    try:
        with contextlib.suppress(RuntimeError):
            if not sys.is_finalizing():
                worker.start()
                finish = worker.join
        for start in range(0, len(data), step):
            transfer(data[start : start + step])
            pieces.put(data[start : start + step])
    finally:
        pieces.put(None)
    finish()
    return f"{crc:08x}"


def _unpack(packed: Host, bits: int, out: Host) -> None:
    """Give each value a byte. The first is in the lowest bits, as torch packs float4."""
    period = math.lcm(bits, 8)
    rows, values = packed.reshape(-1, period // 8), out.reshape(-1, period // bits)
    for i in range(period // bits):
        byte, shift = divmod(i * bits, 8)
        values[:, i] = rows[:, byte] >> shift
        if shift + bits > 8:
            values[:, i] |= rows[:, byte + 1] << (8 - shift)
    out &= 2**bits - 1


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, or of a link's target, only once it is whole."""
    path = path.resolve()
    stem = os.fsencode(path.name)[:100].decode(errors="ignore")  # a name's limit is in bytes
    temporary = path.with_name(f".{stem}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        try:
            os.replace(temporary, path)
        except PermissionError as error:
            raise CheckpointError(
                f"cannot save {path}: it may not be replaced ({error.strerror}), as on Windows "
                "while a program has it open; close it there, or save under another name"
            ) from error
    finally:
        temporary.unlink(missing_ok=True)


def write(
    path: Path, tabulate: Callable[[], str], tensors: list[Tensor], fetch: Callable[[Tensor], Host]
) -> None:
    """Write a checkpoint, asking for its table and then for one C-contiguous array at a time."""
    # The widest first, so that each array is aligned for readers that map the file.
    tensors = sorted(tensors, key=lambda tensor: -_BITS[tensor.dtype])
    entries = _entries(tensors)
    room = HEADER_LIMIT - len(entries) - 8 * len(tensors) - 1000  # for all but the table
    if room < 0:
        raise CheckpointError(
            f"cannot save {path}: the paths of its {len(tensors):,} arrays need more than the "
            f"{HEADER_LIMIT:,} bytes that a safetensors header holds; stack small arrays into "
            "larger ones, or save parts of the tree in separate files"
        )
    tree = tabulate()
    version = 2 if len(tree) > room or len(json.dumps(tree)) > room else 1
    if version == 2:  # the table becomes a tensor, and the header has only that tensor's name
        text = np.frombuffer(tree.encode(), np.uint8)
        names = {t.name for t in tensors}
        tree = next(name for n in range(len(names) + 1) if (name := f"portarr.{n}") not in names)
        tensors.append(Tensor(tree, "uint8", text.shape))
        entries = _entries(tensors)
    with _replacing(path) as file:
        file.seek(len(_header(version, tree, "0" * 8 * len(tensors), "0" * 8, entries)))
        crcs = {
            t.name: _through(text if version == 2 and t.name == tree else fetch(t), file.write)
            for t in tensors
        }
        checksums = "".join(crcs[name] for name in sorted(crcs))
        file.seek(0)
        file.write(_header(version, tree, checksums, _seal(tree, checksums, tensors), entries))


def load_error(path: Path, cause: str) -> CheckpointError:
    return CheckpointError(f"cannot load {path}: {cause}")


def has_header(lead: bytes) -> bool:
    """Whether a file that starts with these bytes may be safetensors."""
    return lead[8:9] == b"{" and int.from_bytes(lead[:8], "little") <= HEADER_LIMIT


def read_lead(path: Path) -> bytes:
    """The first bytes of a file that is really there."""
    if path.exists() and not path.is_file():
        raise load_error(path, "it is not a regular file; copy what it gives to one")
    with open(path, "rb") as file:
        lead = file.read(64)
    if b"version https://git-lfs" in lead:
        raise load_error(
            path, "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder"
        )
    return lead


class Reader:
    """A safetensors file, open until `close`. `table` is None if another tool wrote it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not has_header(lead := read_lead(path)):
            raise self.error(
                "it is a pickle or a zip archive, as torch.save writes, not a safetensors file; "
                "open it with the tool that wrote it, and save it again"
                if lead.startswith((b"PK\x03\x04", b"\x80"))
                else "it is not a safetensors file, or its start is damaged or cut off"
            )
        self.tensors: dict[str, Tensor] = {}
        self.table: str | None = None
        self._offsets: dict[str, int] = {}
        self._crcs: dict[str, str] = {}
        self._file = open(path, "rb")  # noqa: SIM115
        try:
            metadata = self._read_header()
            if any(key.startswith("portarr.") for key in metadata):
                self._read_metadata(metadata)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._file.close()

    def _read_header(self) -> dict[str, str]:
        """Find the tensors, which must fill the rest of the file, and return the metadata."""
        size = os.fstat(self._file.fileno()).st_size
        start = 8 + int.from_bytes(self._file.read(8), "little")
        try:
            header = json.loads(self._file.read(min(start, size) - 8).decode())
            metadata = header.pop("__metadata__", None) or {}
            if not all(type(value) is str for value in metadata.values()):
                raise ValueError("its metadata is not all text")
            end = 0
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                code, shape, (first, last) = entry["dtype"], entry["shape"], entry["data_offsets"]
                tensor = Tensor(name, _DTYPES.get(code) or code.upper(), tuple(shape))
                counts = all(type(n) is int and 0 <= n < 2**63 for n in (first, last, *shape))
                fits = tensor.dtype not in _BITS or (counts and tensor.bits == 8 * (last - first))
                if not (counts and fits and end == first <= last):
                    raise ValueError(f"the shape and offsets of {name!r} do not add up")
                self.tensors[name], self._offsets[name], end = tensor, start + first, last
            if start + end != size:
                raise ValueError(f"it has {size:,} bytes and should have {start + end:,}")
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise self.error(f"it is cut short or damaged ({error})") from None
        return metadata

    def _read_metadata(self, metadata: dict[str, str]) -> None:
        version = metadata.get("portarr.version", "")
        if version.isdecimal() and len(version) < 9 and int(version) > VERSION:
            raise self.error(
                f"it has format version {version}, and this portarr reads up to version "
                f"{VERSION}; upgrade to a newer portarr"
            )
        tree, checksums = metadata.get("portarr.tree", ""), metadata.get("portarr.checksums", "")
        sealed = metadata.get("portarr.seal") == _seal(tree, checksums, self.tensors.values())
        if not sealed or version != ("2" if tree in self.tensors else "1"):
            raise self.error("its header is damaged (the checksum does not match)")
        self._crcs = {
            name: checksums[8 * i : 8 * i + 8] for i, name in enumerate(sorted(self.tensors))
        }
        if version == "2":
            tree = str(self.read(self.tensors.pop(tree)).data, errors="replace")
        self.table = tree

    def error(self, cause: str) -> CheckpointError:
        return load_error(self.path, cause)

    def read(self, tensor: Tensor) -> Host:
        """The tensor, in memory of its own."""
        if tensor.dtype not in _BITS:
            raise self.error(
                f"{tensor.name!r} has the dtype {tensor.dtype}, which portarr cannot read; pass a "
                "like that leaves it out"
            )

        def fill(piece: memoryview) -> None:
            if self._file.readinto(piece) != len(piece):
                raise self.error(f"it is cut short, in {tensor.name!r}")

        host = aligned_empty(tensor.shape, tensor.dtype)
        data = host.reshape(-1).view(np.uint8)
        self._file.seek(self._offsets[tensor.name])
        if tensor.dtype in _PACKED:
            fill((packed := np.empty(tensor.bits // 8, np.uint8)).data)
            _unpack(packed, _BITS[tensor.dtype], data)
        elif not self._crcs:
            fill(data.data)
        elif _through(data, fill) != self._crcs[tensor.name]:
            raise self.error(
                f"the data of {tensor.name!r} is damaged (its checksum does not match)"
            )
        return host

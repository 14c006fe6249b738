"""The folder of compiled kernels. An entry that is absent, damaged or out of reach is a miss."""

import contextlib
import hashlib
import os
import time
import uuid
from pathlib import Path

MOST_BYTES = 256 << 20
"""Past this, the entries that were used longest ago are deleted, down to three quarters of it."""
TRIM_EVERY = 2048
"""Of how many new entries one trims the folder, on average. A full one takes a second to list."""


def _seal(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def read(path: Path) -> bytes | None:
    """The very bytes that were written under this name, or None."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes() if path.is_file() else b""
        if entry[:32] == _seal(path, entry[32:]):
            with contextlib.suppress(OSError):  # the folder may be read-only
                os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
            return entry[32:]
    return None


def write(path: Path, data: bytes) -> None:
    """Make the entry appear whole, if it can: other processes may be reading or writing it too."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(_seal(path, data) + data)
            draft.replace(path)  # Windows refuses while another process has it open
        finally:
            draft.unlink(missing_ok=True)
        if not uuid.uuid4().int % TRIM_EVERY:
            _trim(path.parent)


def _trim(folder: Path) -> None:
    entries = []
    for path in folder.glob("portarr_*.kernel"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = path.stat()
            entries.append((status.st_atime, status.st_size, path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries) if total > MOST_BYTES else ():
        if total > MOST_BYTES * 3 // 4:
            total -= size
            with contextlib.suppress(OSError):
                path.unlink()

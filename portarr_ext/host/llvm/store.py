"""The folder of compiled kernels. An entry that is absent, damaged or out of reach is a miss."""

import contextlib
import hashlib
import uuid
from pathlib import Path


def _seal(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def read(path: Path) -> bytes | None:
    """The very bytes that were written under this name, or None."""
    with contextlib.suppress(OSError):
        entry = path.read_bytes() if path.is_file() else b""
        if entry[:32] == _seal(path, entry[32:]):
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

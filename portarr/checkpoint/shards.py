"""Opening what `load` is given: one file, an index of shards, or a model's folder."""

import contextlib
import glob
import json
from pathlib import Path, PureWindowsPath
from typing import Any

from portarr.checkpoint.file import Reader, Tensor, has_header, load_error, read_lead
from portarr.dispatch.backend import Host
from portarr.errors import CheckpointError
from portarr.tree.path import listed

# In order of preference. diffusers and PEFT name their files otherwise than transformers does.
_PATTERNS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "*.safetensors.index.json",
    "*.safetensors",
)
_SHARD = "-[0-9]*-of-[0-9]*.safetensors"


def _read_index(path: Path) -> dict[str, Path]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise load_error(path, f"it is not valid JSON ({error})") from None
    names: Any = index.get("weight_map") if isinstance(index, dict) else None
    if not (names and isinstance(names, dict) and set(map(type, names.values())) == {str}):
        raise load_error(
            path,
            'it has no "weight_map" from tensors to file names; pass a model\'s folder, or its '
            "model.safetensors.index.json",
        )
    files = {shard: _beside(path, shard) for shard in set(names.values())}
    return {name: files[shard] for name, shard in names.items()}


def _beside(path: Path, shard: str) -> Path:
    # By its name alone: in the Hub's cache, every file is a link to another folder.
    spelt = PureWindowsPath(shard)  # which takes both kinds of slash
    if spelt.anchor or ".." in spelt.parts:
        raise load_error(
            path,
            f"it names the shard {shard!r}, which is outside its folder; keep each shard "
            "beside the index, and name it so",
        )
    return path.parent.joinpath(*spelt.parts)


class Shards:
    """The files that an index names, as if they were one. Only one is open at a time."""

    table = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, Tensor] = {}
        self._open: Reader | None = None
        self._homes = _read_index(path)
        shards = sorted(set(self._homes.values()))
        if missing := [shard.name for shard in shards if not shard.exists()]:
            raise self.error(
                f"its folder is missing the shard {listed(missing)}; download the whole model"
            )
        for shard in shards:
            with contextlib.closing(Reader(shard)) as reader:
                for name, tensor in reader.tensors.items():
                    if self._homes.setdefault(name, shard) == shard:
                        self.tensors[name] = tensor
        if absent := [name for name in self._homes if name not in self.tensors]:
            where = [f"{name!r} is not in {self._homes[name].name}" for name in absent]
            raise self.error(f"{listed(where)}; the index and the shards are not of one download")

    def error(self, cause: str) -> CheckpointError:
        return load_error(self.path, cause)

    def read(self, tensor: Tensor) -> Host:
        """The tensor, in memory of its own."""
        home = self._homes[tensor.name]
        if self._open is None or self._open.path != home:
            self.close()
            self._open = Reader(home)
        if self._open.tensors.get(tensor.name) != tensor:
            raise self.error(f"{home.name} changed while it was being read")
        return self._open.read(tensor)

    def close(self) -> None:
        if self._open is not None:
            self._open.close()


def _only_version(path: Path) -> Path:
    """A model's file or index, unless a save in the other form has left its files beside it."""
    whole = path.with_name(path.name.removesuffix(".index.json"))
    if path == whole:
        rivals = sorted(path.parent.glob(glob.escape(path.stem) + _SHARD))
    else:
        rivals = [whole] if whole.exists() and whole not in _read_index(path).values() else []
    if rivals:
        raise load_error(
            path.parent,
            f"it holds both {path.name} and {rivals[0].name}, which may be of different saves; "
            "delete the older, or pass the file that you mean",
        )
    return path


def _model_in(folder: Path) -> Path:
    for pattern in _PATTERNS:
        found = sorted(p for p in folder.glob(pattern) if not p.name.startswith("."))
        if len(found) == 1 and not found[0].match(f"*{_SHARD}"):
            return _only_version(found[0])
        if found:
            raise load_error(
                folder,
                f"it holds {listed([p.name for p in found])}, and no one index of them; download "
                "the index, or pass the file that you mean",
            )
    raise load_error(folder, "it is a folder with no safetensors file or index; pass the file")


def open_checkpoint(path: Path) -> Reader | Shards:
    """What `path` holds. The caller closes it."""
    path = _model_in(path) if path.is_dir() else path
    is_index = path.suffix.lower() == ".json" and not has_header(read_lead(path))
    return Shards(path) if is_index else Reader(path)

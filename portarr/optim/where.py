"""Naming parameters by path, and choosing among them."""

import collections
import fnmatch
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.tree.path import Path, listed, quoted

Where: TypeAlias = str | Callable[[Path], Any] | Sequence[str] | None
"""A glob on the path, several, or a predicate of it. None is every path."""


def by_name(places: Iterable[tuple[Path, int]]) -> dict[str, int]:
    """Key each number by its path. Paths that print alike, as with a key "a.b", are spelt out."""
    places = list(places)
    counts = collections.Counter(path for path, _ in places)
    return {str(path) if counts[path] == 1 else repr(path.keys): n for path, n in places}


def _as_path(name: str) -> Path:
    keys = name.split(".") if name else []
    return Path(tuple(int(k) if k.isdecimal() and str(int(k)) == k else k for k in keys))


def _test(where: Where) -> Callable[[str], Any]:
    if where is None:
        return lambda name: True
    if isinstance(where, str):
        return lambda name: name == where or fnmatch.fnmatchcase(name, where)
    if callable(where):
        return lambda name: where(_as_path(name))
    if isinstance(where, list | tuple) and all(isinstance(glob, str) for glob in where):
        return lambda name: any(_test(glob)(name) for glob in where)
    raise ArgumentTypeError(
        f"where must be a glob such as '*.bias' or a function of the path, not {where!r}"
    )


def select(where: Where, parameters: Sequence[Sequence[str]]) -> list[int]:
    """The positions of the parameters that match by any of their paths. There must be some."""
    test = _test(where)
    chosen = [i for i, paths in enumerate(parameters) if any(map(test, paths))]
    if not chosen:
        known = listed([quoted(paths[0]) for paths in parameters], most=8)
        raise ArgumentError(
            f"{where!r} matches no parameter that trains; a glob must match the whole of a path, "
            f"and the paths are {known}"
        )
    if isinstance(where, list | tuple):
        for glob in where:
            select(glob, parameters)
    return chosen

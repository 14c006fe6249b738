"""A table of the arrays in a tree."""

import math
from collections.abc import Sequence
from typing import Any

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.device import array_device
from portarr.dispatch.dtypes import host_dtype
from portarr.dispatch.registry import backend_of
from portarr.tree.walk import walk


class _Table(str):
    __repr__ = str.__str__  # shown as a table at a prompt too


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row, with the cells aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def summary(tree: Any) -> str:
    """A table of the paths, shapes, dtypes, devices, bytes and ties of the arrays in `tree`.

    >>> import numpy as np
    >>> w = np.ones((4, 2), np.float32)
    >>> summary({"embed": w, "head": w})
    path   shape   dtype    device  bytes  tied to
    embed  (4, 2)  float32  numpy   32
    head   (4, 2)  float32  numpy          embed
    1 array, 8 elements, 32 bytes
    """
    flat = walk(tree)
    arrays, sizes = flat.leaves, {}
    rows = [("path", "shape", "dtype", "device", "bytes", "tied to")]
    for path, i in flat.occurrences():
        x, tied = arrays[i], i in sizes
        special = backend_of(x).special(x)
        sizes[i] = 0 if special else math.prod(x.shape) * host_dtype(dtype_of(x)).itemsize
        size = "" if tied else "?" if special else f"{sizes[i]:,}"
        first = flat.paths[i] if tied else ""
        rows.append((path, str(tuple(x.shape)), dtype_of(x), array_device(x), size, first))
    lines = in_columns(rows)
    count = f"{len(arrays):,} array{'s' * (len(arrays) != 1)}"
    elements = sum(math.prod(x.shape) for x in arrays)
    lines.append(f"{count}, {elements:,} elements, {sum(sizes.values()):,} bytes")
    return _Table("\n".join(lines))

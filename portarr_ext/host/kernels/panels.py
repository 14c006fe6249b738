"""Turning strided memory into panels, in which a vector's lanes are consecutive."""

from collections.abc import Sequence
from typing import Any

from portarr_ext.host.llvm.code import transposed
from portarr_ext.host.llvm.pointers import Pointer

_AHEAD = 64


def _prefetch(x: Pointer, starts: Sequence[Any]) -> None:
    """No CPU follows so many short runs by itself."""
    for start in starts:
        (x + start + _AHEAD).prefetch()


def turn_in(
    x: Pointer, starts: Sequence[Any], panel: Pointer, pitch: int, in_pairs: bool = False
) -> None:
    """A square whose rows start at these offsets, stored with a lane for each row.

    With `in_pairs`, each element of the square is two neighbours in half precision.
    """
    _prefetch(x, starts)
    dtype = "float32" if in_pairs else x.dtype
    rows = [(x + start).of(dtype).load(len(starts)) for start in starts]
    for i, column in enumerate(transposed(rows)):
        (panel + i * pitch).store(column)


def turn_out(panel: Pointer, y: Pointer, starts: Sequence[Any]) -> None:
    """The inverse of `turn_in`. Where offsets repeat, the first lane stays."""
    _prefetch(y, starts)
    width = len(starts)
    rows = transposed([(panel + i * width).load(width) for i in range(width)])
    for start, row in reversed([*zip(starts, rows, strict=True)]):
        (y + start).store(row)

"""The sizes of a function's results, where dynamo leaves those of its arguments open.

A capture is for one set of shapes. So each open size is tried at a far value on either side, and at
the next one, which shows rounding to a multiple. If the results' sizes follow it in a straight
line, the graph serves all that lie between, and otherwise only the present one. Each run checks the
sizes that come of this.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from portarr.plugin import Arrays
from portarr_ext.torch import private

Shapes: TypeAlias = Sequence[tuple[int, ...]]
_REACH = 8
"""The factor by which a size may differ from the traced one before the graph is traced again."""


class Size(NamedTuple):
    """A constant, plus multiples of some of the arguments' sizes."""

    constant: int
    terms: list[tuple[int, int, int]]
    """Each is a factor, the position of a tensor, and an axis."""

    def given(self, tensors: Arrays) -> Any:
        return self.constant + sum(by * tensors[n].shape[axis] for by, n, axis in self.terms)


def shapes_now(tensors: Arrays) -> Shapes:
    """The shapes in the call that is being traced."""
    return [tuple(map(private.value_now, x.shape)) for x in tensors]


def sizes_of_results(
    tensors: Arrays, present: Shapes, shapes_for: Callable[[Shapes], Shapes | None]
) -> list[Size]:
    """Each size of each result in turn. Dynamo is left with guards under which they hold.

    `shapes_for` gives the results' shapes for other arguments', or None if more than those differ.
    """
    sizes = [Size(size, []) for shape in present for size in shape]
    for name, (n, axis) in _open_sizes(tensors).items() if sizes else ():
        symbol = tensors[n].shape[axis]
        now = private.value_now(symbol)
        least, most = max(2, now // _REACH), now * _REACH  # dynamo itself fixes sizes 0 and 1
        slopes = {
            _slopes(present, shapes_for(_with_size(tensors, name, other)), other - now)
            for other in {least, now + 1, most} - {now}
        }
        if len(slopes) > 1 or (factors := slopes.pop()) is None:
            int(symbol)
            continue
        # Asking makes each a guard.
        bool(symbol >= least), bool(symbol <= most)
        sizes = [
            Size(size.constant - by * now, [*size.terms, (by, n, axis)]) if by else size
            for size, by in zip(sizes, factors, strict=True)
        ]
    return sizes


def _open_sizes(tensors: Arrays) -> dict[str, tuple[int, int]]:
    """Map the formula of each symbolic size to a tensor and an axis that have that size."""
    return {
        str(size): (n, axis)
        for n, x in enumerate(tensors)
        for axis, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt) and not str(size).isdigit()
    }


def _with_size(tensors: Arrays, name: str, value: int) -> Shapes:
    return [
        tuple(value if str(size) == name else private.value_now(size) for size in x.shape)
        for x in tensors
    ]


def _slopes(present: Shapes, other: Shapes | None, change: int) -> tuple[int, ...] | None:
    """By how much each size moves for each unit of the change, if all are whole numbers."""
    if other is None:
        return None
    pairs = zip(present, other, strict=True)
    moves = [b - a for shapes in pairs for a, b in zip(*shapes, strict=True)]
    return None if any(move % change for move in moves) else tuple(m // change for m in moves)

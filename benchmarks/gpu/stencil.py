"""The five-point Laplacian, which the programs on a grid share."""

from typing import Any


def laplacian(padded: Any) -> Any:
    """That of a grid in any library, given with a border of one."""
    neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
    return neighbours - 4 * padded[1:-1, 1:-1]

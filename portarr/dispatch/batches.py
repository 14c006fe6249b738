"""What batching rules have in common. A mapped array has the batch as its first axis."""

from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import each_array
from portarr.dispatch.registry import find_backend


def spread_over(size: int, mapped: Sequence[bool], args: Sequence[Any]) -> list[Any]:
    """The arguments, with each array that is not mapped repeated for every example."""
    return [
        namespace(x).broadcast_to(x, (size, *x.shape)) if not is_mapped and find_backend(x) else x
        for is_mapped, x in zip(mapped, args, strict=True)
    ]


def with_rank(x: Array, rank: int) -> Array:
    """A mapped array whose examples have at least that many axes, as broadcasting would add."""
    missing = rank + 1 - x.ndim
    if missing <= 0:
        return x
    return namespace(x).reshape(x, (x.shape[0], *(1,) * missing, *x.shape[1:]))


def aligned(mapped: Sequence[bool], args: Sequence[Any]) -> list[Any]:
    """Arguments that broadcast against each other as their examples do."""
    pairs = list(zip(mapped, args, strict=True))
    rank = max(x.ndim - is_mapped for is_mapped, x in pairs if find_backend(x))
    return [with_rank(x, rank) if is_mapped else x for is_mapped, x in pairs]


def merged(x: Array, axis: int = 0) -> Array:
    """`x` with the batch moved next to an example's `axis`, and made one with it."""
    xp, shape = namespace(x), x.shape[1:]
    x = xp.moveaxis(x, 0, axis) if axis else x
    return xp.reshape(x, (*shape[:axis], x.shape[axis] * shape[axis], *shape[axis + 1 :]))


def parted(y: Array, size: int, length: int, axis: int = 0) -> Array:
    """The inverse of `merged`, for examples that have that `length` along the axis."""
    xp = namespace(y)
    y = xp.reshape(y, (*y.shape[:axis], size, length, *y.shape[axis + 1 :]))
    return xp.moveaxis(y, axis, 0) if axis else y


def leading(primitive: Callable[..., Any]) -> Callable[..., Any]:
    """The rule of a primitive whose arrays have the same leading axes, however many."""
    return lambda size, mapped, *args: primitive(*spread_over(size, mapped, args))


def along_the_next(primitive: Callable[..., Any]) -> Callable[..., Any]:
    """`leading`, for a primitive whose last argument is an axis."""
    return lambda size, mapped, *args: leading(primitive)(size, mapped, *args[:-1], args[-1] + 1)


def folding(primitive: Callable[..., Any]) -> Callable[..., Any]:
    """The rule of a primitive whose arrays and results all have a first axis of examples."""

    def rule(size: int, mapped: Sequence[bool], *args: Any) -> Any:
        whole = spread_over(size, mapped, args)
        result = primitive(*(merged(x) if find_backend(x) else x for x in whole))
        return each_array(lambda y: parted(y, size, whole[0].shape[1]), result)

    return rule

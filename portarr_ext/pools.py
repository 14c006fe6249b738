"""The routes of plain and adaptive pools, from a backend's maximum, mean and their gradients."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import portarr as pa
from portarr.plugin import Array, Window

Function: TypeAlias = Callable[..., Any]

GRADIENTS: dict[Function, Function] = {
    pa.max_pool: pa.max_pool_grad,
    pa.avg_pool: pa.avg_pool_grad,
    pa.adaptive_max_pool: pa.adaptive_max_pool_grad,
    pa.adaptive_avg_pool: pa.adaptive_avg_pool_grad,
}


def routes(
    largest: Function,
    mean: Function,
    largest_grad: Function,
    mean_grad: Function,
    declines: Callable[[Array, Window], str | None] = lambda x, window: None,
) -> Iterator[tuple[Function, Function, Function]]:
    """Each function, its route, and when that declines. Means count padding by default."""
    for function, run, run_grad in (
        (pa.max_pool, largest, largest_grad),
        (pa.avg_pool, mean, mean_grad),
        (pa.adaptive_max_pool, largest, largest_grad),
        (pa.adaptive_avg_pool, mean, mean_grad),
    ):
        yield function, run, lambda x, window, *_: declines(x, window)
        yield GRADIENTS[function], run_grad, lambda dy, x, window, *_: declines(x, window)

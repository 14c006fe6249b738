"""Which operation each kernel serves."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import portarr as pa
from portarr_ext.cuda import attention, conv, pools, products
from portarr_ext.cuda.driver import Driver

Function: TypeAlias = Callable[..., Any]
Kind: TypeAlias = Literal["native", "kernel"]

_ROUTES: list[tuple[Function, Function, Kind, Function | None]] = [
    (pa.matmul, products.matmul, "native", products.declines),
    (pa.batched_matmul, products.batched_matmul, "native", products.declines),
    (pa.linear, products.linear, "native", lambda x, w, bias: products.declines(x, w.T)),
    (pa.max_pool, pools.maximum, "kernel", None),
    (pa.max_pool_grad, pools.maximum_grad, "kernel", None),
    (pa.adaptive_max_pool, pools.maximum, "kernel", None),
    (pa.adaptive_max_pool_grad, pools.maximum_grad, "kernel", None),
    (pa.avg_pool, pools.average, "kernel", None),
    (pa.avg_pool_grad, pools.average_grad, "kernel", None),
    (pa.adaptive_avg_pool, pools.average, "kernel", None),
    (pa.adaptive_avg_pool_grad, pools.average_grad, "kernel", None),
    (pa.lp_pool, pools.power, "kernel", None),
    (pa.lp_pool_grad, pools.power_grad, "kernel", None),
    (pa.conv, conv.conv, "kernel", conv.declines),
    (pa.conv_grad, conv.conv_grad, "kernel", lambda dy, x, w, *r: conv.declines(x, w, None, *r)),
    (pa.attention, attention.attention, "kernel", attention.declines),
    (pa.softmax, attention.softmax, "kernel", attention.declines),
    (pa.log_softmax, attention.log_softmax, "kernel", attention.declines),
]


def routes(driver: Driver) -> Iterator[tuple[Function, Function, Kind, Function | None]]:
    """Each operation with its route on this driver, that route's kind, and when it declines."""
    for operation, run, kind, declines in _ROUTES:
        bound = functools.update_wrapper(functools.partial(run, driver), run)
        yield operation, bound, kind, declines

"""Which operation each kernel serves."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import portarr as pa
from portarr.plugin import attention_grad
from portarr_ext.cuda import attention, conv, pools, products
from portarr_ext.cuda.driver import Driver
from portarr_ext.pools import routes as pool_routes

Function: TypeAlias = Callable[..., Any]
Kind: TypeAlias = Literal["native", "kernel"]

_ROUTES: list[tuple[Function, Function, Kind, Function | None]] = [
    (pa.matmul, products.matmul, "native", products.declines),
    (pa.batched_matmul, products.batched_matmul, "native", products.declines),
    (pa.linear, products.linear, "native", lambda x, w, bias: products.declines(x, w.T)),
    (pa.conv, conv.conv, "kernel", conv.declines),
    (pa.conv_grad, conv.conv_grad, "kernel", lambda dy, x, w, *r: conv.declines(x, w, None, *r)),
    (pa.attention, attention.attention, "kernel", attention.declines),
    (attention_grad, attention.attention_grad, "native", attention.declines),
    (pa.softmax, attention.softmax, "kernel", attention.declines),
    (pa.log_softmax, attention.log_softmax, "kernel", attention.declines),
]


def routes(driver: Driver) -> Iterator[tuple[Function, Function, Kind, Function | None]]:
    """Each operation with its route on this driver, that route's kind, and when it declines."""

    def bound(run: Function) -> Function:
        return functools.update_wrapper(functools.partial(run, driver), run)

    for operation, run, kind, declines in _ROUTES:
        yield operation, bound(run), kind, declines
    parts: list[Function] = [pools.maximum, pools.average, pools.maximum_grad, pools.average_grad]
    for operation, run, declines in pool_routes(*map(bound, parts)):
        yield operation, run, "kernel", declines

"""Exchanging arrays with other libraries on the GPU."""

from contextlib import AbstractContextManager, nullcontext

from portarr.plugin import Array, Backend
from portarr_ext.cuda import exchange


def lend(x: Array, packed: bool) -> AbstractContextManager[Array]:
    return nullcontext(x)


def receive(
    backend: Backend, x: Array, source: Backend, place: str, dtype: str, share: bool
) -> Array | None:
    if not (place.startswith("gpu") and exchange.on_cuda(x, source)):
        return None
    return exchange.carry(x, source, backend, place, dtype, share, packed=True)

"""Exchanging tensors with other libraries on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from portarr.plugin import Array, Backend
from portarr_ext.cuda import exchange


@contextmanager
def lend(x: Array, packed: bool) -> Iterator[Array]:
    # `Tensor.__dlpack__` refuses a tensor that is not on the current device.
    with torch.cuda.device_of(x):
        x = x.detach().resolve_conj().resolve_neg()  # DLPack drops the lazy bits
        if packed and not (x.is_contiguous() and x.data_ptr() % exchange.ALIGNMENT == 0):
            x = x.clone(memory_format=torch.contiguous_format)
        yield x


def receive(
    backend: Backend, x: Array, source: Backend, place: str, dtype: str, share: bool
) -> Array | None:
    if not (place.startswith("cuda") and exchange.on_cuda(x, source)):
        return None
    return exchange.carry(x, source, backend, place, dtype, share)

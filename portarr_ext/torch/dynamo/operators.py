"""A call's forward and backward programs as two operators, which torch's compilers do not enter.

The residuals stay outside the graph, since their shapes may change with each new capture.
The graph saves a ticket for them, and they live as long as its memory does.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from portarr import GradientError, TraceError
from portarr.dispatch.autodiff import or_zeros
from portarr.flow.nodes import pulled
from portarr.plugin import Array, Arrays
from portarr.tree.flat import pick, replaced_at
from portarr_ext.torch.dynamo.outer import awaits_a_write
from portarr_ext.torch.dynamo.sites import SITES, CallSite, Ready

Gradients = Sequence[Array | None]

_ways_back: dict[int, Callable[[Arrays, Gradients], Arrays]] = {}
_tickets = itertools.count()
# A CUDA graph would repeat the kernels without the guards.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def results(site: CallSite, leaves: Sequence[Any], outer: Arrays) -> list[Any]:
    """The leaves of a call's result. The `outer` arrays only order it among writes to them."""
    tensors = site.arguments.tensors(leaves)
    # Dynamo keeps a float as an input only if its one use is in arithmetic with a tensor.
    one = torch.ones((), dtype=torch.float64, device="cpu")
    floats = [one * x for x in site.arguments.floats(leaves)]
    sizes = [size.given(tensors) for size in site.sizes]
    outer = [x.detach() for x in outer]
    return site.result.filled(_Call.apply(site, floats, outer, sizes, *tensors))


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, site: CallSite, floats: Arrays, outer: Arrays, sizes: Any, *tensors: Array
    ) -> tuple[Array, ...]:
        ticket, *outputs = _forward(site.label, [*tensors], floats, outer, sizes)
        context.site = site
        context.save_for_backward(ticket, *tensors)
        context.mark_non_differentiable(*pick(outputs, site.constants))
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *dys: Array | None) -> tuple[Array | None, ...]:
        (ticket, *tensors), site = context.saved_tensors, context.site
        grads = _backward(site.label, ticket, tensors, [*dys])
        return None, None, None, None, *replaced_at([None] * len(tensors), site.wanted, grads)


def _site(label: str) -> CallSite:
    return getattr(SITES, label.partition(" ")[0])


@torch.library.custom_op("portarr::forward", mutates_args=(), tags=_TAGS)
def _forward(
    label: str, tensors: list[Tensor], floats: list[Tensor], outer: list[Tensor], sizes: list[int]
) -> list[Tensor]:
    site = _site(label)
    if any(map(awaits_a_write, site.outer_arrays, outer)):
        raise TraceError(
            f"{site.name} closes over an array that its caller under torch.compile has changed, "
            "and would get the old values; pass that array as an argument"
        )
    ready = site.ready(tensors, [*map(float, floats)], sizes)
    ticket = torch.tensor(number := next(_tickets), device="cpu")
    if site.wanted:
        outputs, _ways_back[number] = _keeping_residuals(ready, site.wanted)
        weakref.finalize(ticket.untyped_storage(), _ways_back.pop, number)
    else:
        outputs = ready.run()
    return [ticket, *map(_packed, outputs)]


@_forward.register_fake
def _forward_types(
    label: str, tensors: Arrays, floats: Arrays, outer: Arrays, sizes: Any
) -> list[Array]:
    remaining = iter(sizes)
    outputs = [
        tensors[0].new_empty([*itertools.islice(remaining, rank)], dtype=getattr(torch, dtype))
        for rank, dtype in _site(label).result.kinds
    ]
    return [torch.empty((), dtype=torch.int64, device="cpu"), *outputs]


def _keeping_residuals(
    ready: Ready, wanted: list[int]
) -> tuple[Arrays, Callable[[Arrays, Gradients], Arrays]]:
    """The outputs and the way back. That holds none of the graph's tensors, which it may reuse."""
    subprogram, order, count = ready.subprogram, ready.order, len(ready.subprogram.made)
    positions, others = pick(order, wanted), replaced_at(ready.inputs, order, [None] * len(order))
    pullback = subprogram.pullback(positions)
    made = pullback.split.forward.of(ready.inputs) if pullback else ready.run()
    residuals = made[count:]

    def way_back(tensors: Arrays, dys: Gradients) -> Arrays:
        inputs = replaced_at(others, order, tensors)
        if pullback is None:
            return pulled(subprogram.bodies[0], inputs, positions, dys)
        return or_zeros(pullback(inputs, residuals, dys), pick(inputs, positions))

    return made[:count], way_back


@torch.library.custom_op("portarr::backward", mutates_args=(), tags=_TAGS)
def _backward(
    label: str, ticket: Tensor, tensors: list[Tensor], dys: list[Tensor | None]
) -> list[Tensor]:
    if (way_back := _ways_back.get(int(ticket))) is None:
        raise GradientError(
            "the residuals of a compiled function are gone, as a hook replaced the tensors that "
            "torch.compile saved; call it outside that hook"
        )
    with torch.no_grad():
        return [*map(_packed, way_back([x.detach() for x in tensors], dys))]


@_backward.register_fake
def _backward_types(label: str, ticket: Array, tensors: Arrays, dys: Gradients) -> list[Array]:
    return [x.new_empty(x.shape) for x in pick(tensors, _site(label).wanted)]


def _packed(x: Array) -> Array:
    """`x` as the graph takes it to be: in C order, from the start of its memory."""
    plain = x.is_contiguous() and not (x.storage_offset() or x.is_conj() or x.is_neg())
    return x.detach() if plain else x.new_empty(x.shape).copy_(x)

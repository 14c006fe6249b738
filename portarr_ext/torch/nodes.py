"""How trees enter torch's modules and optimisers."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from portarr.plugin import OPAQUE, Mark, NodeKind, ObjectKind, Sealed

_PINNED = "torch", "move its state_dict() instead"


class _Module(ObjectKind):
    pinned = _PINNED

    def __init__(self, cls: type) -> None:
        super().__init__(cls, inline=("_parameters", "_buffers", "_modules"))

    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        for parameter in node._parameters.values():
            yield parameter, "parameter"
        for name, value in (*node._buffers.items(), *vars(node).items()):
            yield value, "frozen"
            if name not in node._buffers or name in node._non_persistent_buffers_set:
                yield value, "derived"  # absent from `state_dict()`, and so from others' files


class _Optimizer(ObjectKind):
    pinned = _PINNED

    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        for group in node.param_groups:
            for parameter in group["params"]:
                yield parameter, "parameter"
            for value in group.values():
                if isinstance(value, torch.Tensor):
                    yield value, "frozen"
                    yield value, "counter"
        for state in node.state.values():
            yield state, "frozen"
            # In half precision a step count would stop at 256 or 2048.
            for name in ("step", "mu_product", "eta", "mu"):
                yield state.get(name), "counter"

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        super().fill(node, aux, keys, children)
        # A scheduler replaces `step` with a closure, which would go on stepping the original.
        if hasattr(vars(node).get("step"), "_wrapped_by_lr_sched"):
            node.step = _tracked_step(weakref.ref(node))


def _tracked_step(reference: Any) -> Any:
    def step(*args: Any, **kwargs: Any) -> Any:
        optimizer = reference()
        optimizer._opt_called = True
        return type(optimizer).step(optimizer, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def kind_of(cls: type) -> NodeKind | None:
    """The kind of one of torch's classes, where it is not a plain object."""
    if issubclass(cls, torch.jit.ScriptModule):  # its tensors live in C++
        return Sealed(lambda module: module.state_dict().values())
    if issubclass(cls, torch.nn.Module):
        return _Module(cls)
    if issubclass(cls, torch.optim.Optimizer):
        return _Optimizer(cls)
    return OPAQUE if issubclass(cls, torch.Size | torch.dtype | torch.device) else None

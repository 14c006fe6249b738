"""How trees enter torch's modules and optimisers."""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from portarr import device_of, fmap
from portarr.dispatch.nodes import Blank, Mark
from portarr.plugin import OPAQUE, NodeKind, ObjectKind
from portarr.tree.kinds import Sealed, TupleKind
from portarr_ext.torch import private


class _Stateful(ObjectKind):
    pinned = "torch", "move its state_dict() instead"

    def saves(self, key: Any) -> bool:
        # Hooks are code, kept under numbers that differ from process to process.
        return not (key.startswith("_") and "hook" in key)


class _Module(_Stateful):
    def __init__(self, cls: type) -> None:
        super().__init__(cls, inline=("_parameters", "_buffers", "_modules"))

    def attributes(self, node: Any) -> dict[str, Any]:
        found = super().attributes(node)
        found.pop("_compiled_call_impl", None)  # from `module.compile()`; it runs the original
        return found

    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        for parameter in node._parameters.values():
            yield parameter, "parameter"
        for name, value in (*node._buffers.items(), *vars(node).items()):
            yield value, "frozen"
            if name not in node._buffers or name in node._non_persistent_buffers_set:
                yield value, "derived"  # absent from `state_dict()`, and so from others' files


class _Compiled(_Module):
    """What `torch.compile(module)` returns. Its `forward` is a closure over the original."""

    def attributes(self, node: Any) -> dict[str, Any]:
        closures = "forward", "_forward", "__call__", "get_compiler_config"
        return {k: v for k, v in super().attributes(node).items() if k not in closures}

    def saves(self, key: Any) -> bool:
        return key != "dynamo_ctx" and super().saves(key)

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        super().fill(node, aux, keys, children)
        node._initialize()


class _Packed(TupleKind):
    host = "torch:cpu"

    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        yield node.batch_sizes, "host"


class _Optimizer(_Stateful):
    host = "torch:cpu"

    def __init__(self, cls: type) -> None:
        super().__init__(cls)
        self.counts_on_device = issubclass(cls, torch.optim.ASGD)

    def attributes(self, node: Any) -> dict[str, Any]:
        # In the parameters' order, and not the order in which they first had a gradient.
        state = copy.copy(node.state)
        for parameter in (p for group in node.param_groups for p in group["params"]):
            if parameter in state:
                state[parameter] = state.pop(parameter)
        return super().attributes(node) | {"state": state}

    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        for group in node.param_groups:
            for parameter in group["params"]:
                yield parameter, "parameter"
                # Python reads these at every step, so from a GPU each would be a wait.
                if not (group.get("capturable") or group.get("fused") or self.counts_on_device):
                    for name in ("step", "mu_product"):
                        yield node.state.get(parameter, {}).get(name), "host"
            for value in group.values():
                if isinstance(value, torch.Tensor):
                    yield value, "frozen"
                    yield value, "counter"
        for state in node.state.values():
            yield state, "frozen"
            # In half precision a step count would stop at 256 or 2048.
            for name in ("step", "mu_product", "eta", "mu"):
                yield state.get(name), "counter"

    def expecting(self, node: Any, saved: Any) -> Any:
        """The optimiser with the file's state: its own is made only by a step."""
        parameters = _same_parameters(node, saved)
        if parameters is None:
            return node
        state, records = copy.copy(node.state), dict(saved["state"])
        state.clear()
        for label in saved["state"]:
            # A file lists a key that is an array as `key0`, and its value as `value0`.
            key = records.get(str(label).replace("value", "key", 1))
            if (parameter := parameters.get(id(key))) is not None and label.startswith("value"):
                record = _beside(records.pop(label), parameter)
                if hasattr(node, "_with_named_tuples"):  # one that `as_torch` made
                    record = node._with_named_tuples(record, parameter)
                state[parameter] = record
        state.update((k, v) for k, v in records.items() if id(v) not in parameters)
        new = object.__new__(self.cls)
        vars(new).update(vars(node), state=state)
        return new

    def fill(self, node: Any, aux: Any, keys: Sequence[Any], children: list[Any]) -> None:
        super().fill(node, aux, keys, children)
        private.rebind_step(node)


def _same_parameters(optimizer: Any, saved: Any) -> dict[int, Any] | None:
    """Each parameter by the `id` of its saved twin; None if that is not such an optimiser."""
    try:
        # A file does not name the class, so it is known by its hyperparameters.
        names = (set(saved["defaults"]) ^ set(optimizer.defaults)) - {"differentiable"}
        groups = zip(saved["param_groups"], optimizer.param_groups, strict=True)
        pairs = [pair for a, b in groups for pair in zip(a["params"], b["params"], strict=True)]
        fits = not names and isinstance(saved["state"], dict)
    except (TypeError, KeyError, ValueError):
        return None
    return {id(twin): parameter for twin, parameter in pairs} if fits else None


def _beside(record: Any, parameter: Any) -> Any:
    device = device_of(parameter)
    return fmap(lambda x: Blank(x.shape, device), record, is_leaf=lambda x: type(x) is Blank)


def kind_of(cls: type) -> NodeKind | None:
    """The kind of one of torch's classes, where it is not a plain object."""
    if issubclass(cls, torch.jit.ScriptModule):  # its tensors live in C++
        return Sealed(lambda module: module.state_dict().values())
    if dynamo := sys.modules.get("torch._dynamo.eval_frame"):
        if issubclass(cls, dynamo.OptimizedModule):
            return _Compiled(cls)
        if issubclass(cls, dynamo._TorchDynamoContext):
            return OPAQUE
    if issubclass(cls, torch.nn.Module):
        return _Module(cls)
    if issubclass(cls, torch.optim.Optimizer):
        return _Optimizer(cls)
    if issubclass(cls, torch.nn.utils.rnn.PackedSequence):
        return _Packed(cls)
    return OPAQUE if issubclass(cls, torch.Size | torch.dtype | torch.device) else None

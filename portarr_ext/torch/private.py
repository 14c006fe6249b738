"""Every use of torch's private names, each with what happens in a torch that has changed it."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from portarr import DeviceError
from portarr.plugin import Array


def _found(path: str) -> Any:
    """What torch has at that dotted path, if anything."""
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return None


def _needed(path: str) -> Any:
    """What torch has at that path, or else a function that raises."""

    def refuse(*args: Any) -> Any:
        raise _unknown(path)

    return _found(path) or refuse


def _unknown(name: str) -> DeviceError:
    return DeviceError(
        f"portarr needs {name}, which torch {torch.__version__} has changed; upgrade portarr, or "
        "use an earlier torch"
    )


# Whether torch is watching the work on tensors. If it cannot be asked, it is taken to be.

transforms_active = _found("_C._are_functorch_transforms_active") or (lambda: True)
modes_active = _found("_C._len_torch_dispatch_stack") or (lambda: True)
is_batch_of_gradients = _found("_C._functorch.is_legacy_batchedtensor") or (lambda x: False)
"""Whether `is_grads_batched=True` made a tensor. If one is missed, asking its address raises."""


_AUTOGRAD = _found("_C.DispatchKey.AutogradFunctionality")


def is_batched(x: Array) -> bool:
    """Whether `torch.vmap` maps over `x`. If that cannot be asked, a branch on a batch raises."""
    with contextlib.suppress(AttributeError):
        inner = torch._C._functorch
        while inner.is_functorch_wrapped_tensor(x):
            if inner.is_batchedtensor(x):
                return True
            x = inner.get_unwrapped(x)
    return False


def is_below_autograd() -> bool:
    """Whether this is inside a custom operator, which autograd does not see. If unknown, False."""
    try:
        return torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)
    except (AttributeError, TypeError):
        return False


def forward_mode() -> contextlib.AbstractContextManager[Any]:
    """A context in which tangents are followed. Without it, a rule's forward mode raises."""
    return _needed("autograd.forward_ad._set_fwd_grad_enabled")(True)


def may_have_tangents() -> bool:
    """Whether forward-mode autodiff may be on. If torch cannot be asked, it may be."""
    return getattr(forward_ad, "_current_level", 0) >= 0


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hide work from `torch.func` and dispatch modes. If torch cannot, a read of values raises."""
    hiders = _found("_C._DisableFuncTorch"), _found("utils._python_dispatch._disable_current_modes")
    with contextlib.ExitStack() as stack:
        for hide in filter(None, hiders) if transforms_active() or modes_active() else ():
            stack.enter_context(hide())
        yield


# What keeps a compiled function in dynamo's graph. Without any of it, the call breaks the graph.


class Changes(NamedTuple):
    parts: dict[int, Collection[str] | None]
    """By the `id` of each object, its attributes or variables that change; None for any part."""
    tensors: list[Callable[[], Array | None]]
    """A weak reference to each real tensor that is written to."""


def changes_so_far() -> Changes | None:
    """What the Python that dynamo has traced so far will change, but only once the graph has run.

    The result is None if dynamo is not tracing, or cannot be asked.
    """
    found, written = changes = Changes({}, [])
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        effects, of_global = tracer.output.side_effects, torch._dynamo.variables.NewGlobalVariable
        objects = {id(x): x for x in effects.keepalive}
        for identity, variable in effects.id_to_variable.items():
            if type(variable.mutation_type).__name__.endswith("New"):  # made by that Python
                continue
            x, names = objects[identity], effects.store_attr_mutations.get(variable)
            if type(variable) is of_global:
                found[id(tracer.f_globals)] = {*tracer.symbolic_globals}
            elif effects.is_modified(variable):
                has_items = isinstance(x, CellType | Collection)
                found[identity] = None if has_items or not names else {*names}
                if names and hasattr(x, "__dict__") and not isinstance(x, type):
                    found[id(vars(x))] = {*names}
        for x in objects.values():
            # Such a class may keep its attributes elsewhere, as a module does its buffers.
            held = getattr(x, "__dict__", {}) if hasattr(type(x), "__getattr__") else {}
            if any(isinstance(table, dict) and id(table) in found for table in held.values()):
                found[id(x)] = None
        for node in tracer.output.root_tracer.graph.find_nodes(op="placeholder"):
            if is_written(node.meta["example_value"]):
                written.append(weakref.ref(node.meta["grapharg"].example))
    except (AttributeError, KeyError):
        return None
    return changes


def is_from_outside(name: str) -> bool:
    """Whether a local variable of the function that dynamo is tracing holds an object that exists
    already, as opposed to one that the traced Python makes."""
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        variable = tracer.output.current_tx.symbolic_locals[name]
        made = type(variable.mutation_type).__name__.endswith("New")
        return variable.source is not None and not made
    except (AttributeError, KeyError):
        return False


def guard_aliases(mark: str) -> bool:
    """For this trace, guard each later name of an object that is first reached by way of `mark`.

    Dynamo gives both names one input. If just one of them is a global's, it does not guard that
    they stay one object, and the graph goes on using the first. False if dynamo cannot be told.
    """
    try:
        tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
        builder: Any = torch._dynamo.variables.builder
        usual, same = builder.make_dupe_guard, builder.GuardBuilder.DUPLICATE_INPUT
        tracer.output.add_cleanup_hook(lambda: setattr(builder, "make_dupe_guard", usual))
    except AttributeError:
        return False

    def guard(later: Any, first: Any) -> Any:
        if first and first != later and mark in first.name:
            return functools.partial(same, source_b=first)
        return usual(later, first)

    builder.make_dupe_guard = guard
    return True


def never_start_at(function: Callable[..., Any]) -> None:
    """Let dynamo trace a function only as a part of its caller, and so nothing inside it after a
    graph break. If torch cannot, dynamo may trace pieces of portarr, which is slow."""
    with contextlib.suppress(AttributeError, TypeError):
        frames = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def break_graph(reason: str) -> None:
    """End dynamo's graph here. With `fullgraph=True`, the reason is in torch's error."""
    if hasattr(torch._dynamo, "graph_break"):
        torch._dynamo.graph_break(msg=reason)


def value_now(number: Any) -> Any:
    """The value of a size or a float in the call that is being traced. Asking adds no guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    if (value := number.node.hint) is None:
        raise ValueError("one of its sizes or numbers depends on a tensor's values")
    return value


def is_plain_fake(x: Array) -> bool:
    """Whether a traced tensor stands for one that is of no subclass."""
    return type(x) is _found("_subclasses.FakeTensor")


def is_written(x: Array) -> bool:
    """Whether a graph that is being traced has so far written to the memory of this input."""
    return is_plain_fake(x) and not x.is_inference() and x._version > 0


# What only saves time.


def _tensor_guards(arrays: Sequence[Array]) -> Callable[..., bool]:
    # What torch.compile uses: type, dtype, device, shape, strides and flags, in one C++ loop.
    static = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    return torch._C._dynamo.guards.TensorGuards(*arrays, **static).check


@functools.cache
def _guards_work() -> bool:
    """Whether torch's guards notice each change that would make a remembered layout wrong."""
    x = torch.empty(2, 2, dtype=torch.float32, device="cpu")
    unlike = x.T, x[:1], x.view(torch.int32), x.to("meta"), x.detach().requires_grad_()
    try:
        check = _tensor_guards([x])
        return check(x.clone()) and not any(map(check, (*unlike, torch._neg_view(x))))
    except Exception:
        return False


def guard(arrays: Sequence[Array]) -> Callable[..., bool] | None:
    """A quick test that tensors are like these in all but values and addresses, if there is one."""
    # The guards are blind to the dispatch keys that are switched off, as inside an operator.
    if transforms_active() or modes_active() or is_below_autograd() or not _guards_work():
        return None
    return _tensor_guards(arrays)


empty_on_cpu = _found("_C._dynamo.guards._empty_strided_cpu") or (
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
)
"""`empty_on_cpu(shape, strides, dtype)`, which takes a third of the time of `torch.empty`."""


def foreach(name: str) -> Callable[..., Sequence[Array]] | None:
    """torch's function of that name over lists of tensors, if it has one."""
    return _found(f"_foreach_{name}")


# What nothing can stand in for.

adaptive_mean_grads = {
    axes: _needed(f"ops.aten._adaptive_avg_pool{axes}d_backward") for axes in (2, 3)
}
as_subclass = _needed("Tensor._make_subclass")

_HOOKS = {
    "_backward_hooks": torch.Tensor.register_hook,
    "_post_accumulate_grad_hooks": torch.Tensor.register_post_accumulate_grad_hook,
}


def copy_hooks(old: Array, new: Array) -> None:
    """Give a new leaf the gradient hooks of the one that it replaces."""
    for name, register in _HOOKS.items():
        if not hasattr(old, name):
            raise _unknown(f"Tensor.{name}")
        for hook in (getattr(old, name) or {}).values():
            register(new, hook)


_MODULE_NAMES = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
_COMPILED_NAMES = "OptimizedModule._initialize", "_TorchDynamoContext"


def check_module(cls: type) -> None:
    """Refuse a class of module, if torch has changed a name by which `nodes` takes it apart."""
    sample = torch.nn.Module()
    for name in (*_MODULE_NAMES, "_compiled_call_impl"):
        if not hasattr(sample, name):
            raise _unknown(f"Module.{name}")
    for name in _COMPILED_NAMES if cls.__module__.startswith("torch._") else ():
        if _found(f"_dynamo.eval_frame.{name}") is None:
            raise _unknown(name)


def rebind_step(optimizer: Any) -> None:
    """Make the `step` that a scheduler left on an optimiser step this copy of it.

    That closure would go on stepping the original. It is known by its weak reference, and not by
    the scheduler's marks.
    """

    def redirected(cell: CellType) -> CellType:
        held = cell.cell_contents
        if isinstance(held, weakref.ref) and isinstance(held(), torch.optim.Optimizer | None):
            return CellType(weakref.ref(optimizer))
        return cell

    old = vars(optimizer).get("step")
    if isinstance(old, FunctionType) and old.__closure__:
        cells = tuple(map(redirected, old.__closure__))
        optimizer.step = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
        optimizer.step.__kwdefaults__ = old.__kwdefaults__
        vars(optimizer.step).update(vars(old))

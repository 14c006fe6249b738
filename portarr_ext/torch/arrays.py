"""PyTorch's tensors and devices."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from portarr import DeviceError, fmap, leaves
from portarr.compiler.compile import CompiledFunction
from portarr.plugin import DTYPES, FLOAT8, Array, Backend, Host, NodeKind, host_dtype
from portarr_ext.cuda import exchange, user_graphs
from portarr_ext.cuda.driver import BETWEEN_CAPTURES
from portarr_ext.floors import older
from portarr_ext.torch import namespace, nodes, private
from portarr_ext.torch.distributed import is_distributed, replicating
from portarr_ext.torch.opaque import has_open_shape, with_fixed_shape
from portarr_ext.torch.operands import inexact

# NumPy has these only through ml_dtypes, which torch does not know: they cross as integers.
_AS_INTEGERS = {"bfloat16": "int16"} | {name: "int8" for name in FLOAT8 if hasattr(torch, name)}
_DTYPES = DTYPES.union(_AS_INTEGERS)
_AUTOCAST = "cpu", "cuda", "mps"
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_TAKES_OPERATORS = not older(torch, "2.13")
"""Whether a compiled function can stay in dynamo's graph. An earlier dynamo follows less Python."""

derivative_depth = ContextVar("portarr_torch_gradient", default=0)
"""How many of portarr's derivatives are being taken by autograd, one inside another."""

private.never_start_at(CompiledFunction.__call__)


def _address(x: Array) -> int:
    """0 for tensors with no memory of their own: empty, meta, sparse, traced or distributed."""
    try:
        address = x.data_ptr() if type(x) in _PLAIN else 0
    except RuntimeError:
        return 0
    if not address or x.is_cpu or x.is_cuda:
        return address
    # On MPS it is the offset added to the address of a buffer *object*, which may lie a few bytes
    # from the next one (getMTLBufferStorage in ATen/native/mps/OperationUtils.h).
    offset = x.storage_offset() * x.itemsize
    buffer = address - offset
    return buffer and (buffer << 64) + offset


class _Snapshot:
    """A copy of a tensor's bits, which is compared where it lies: the host is far from a GPU."""

    def __init__(self, x: Array) -> None:
        copy = x.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
        self._type = x.shape, x.dtype, x.device, x.requires_grad
        self._bits = copy.flatten().view(torch.uint8)

    def __hash__(self) -> int:
        return hash(self._type)

    def __eq__(self, other: object) -> bool:
        alike = type(other) is _Snapshot and self._type == other._type
        return alike and torch.equal(self._bits, other._bits)  # type: ignore[attr-defined]


def _signature(x: Array) -> Any:
    return None if is_dynamo_compiling() else (type(x), x.dtype, x.shape, x.device, x.layout)


class TorchBackend(Backend):
    protocol = 1
    name = "torch"
    array_types = (torch.Tensor,)
    xp = namespace.xp
    composed = namespace.COMPOSED
    composed_for_gradients = namespace.COMPOSED_FOR_GRADIENTS
    composed_for_half = ("cumulative_sum", "prod")
    routes = "portarr_ext.torch.routes"
    records_real_arrays = True
    signature = staticmethod(_signature)
    view_key = staticmethod(_address)

    def node_kind(self, cls: type) -> NodeKind | None:
        if issubclass(cls, torch.nn.Module):
            private.check_module(cls)
        return nodes.kind_of(cls)

    def view_identity(self, x: Array) -> Any:
        lazy = x.is_conj(), x.is_neg()
        return type(x), x.device, x.dtype, x.shape, x.stride(), x.requires_grad, lazy

    def special(self, x: Array) -> str | None:
        if x.is_nested:
            return "a nested tensor (pass its .unbind())"
        if x.layout != torch.strided:
            return "a sparse tensor (pass its .to_dense())"
        if x.is_quantized:
            return "a quantized tensor (pass its .dequantize())"
        if isinstance(x, torch.masked.MaskedTensor):
            return "a masked tensor (pass its .get_data() and its .get_mask())"
        return None

    def trains(self, x: Array) -> bool:
        return type(x) is torch.Tensor or x.requires_grad or not isinstance(x, torch.nn.Parameter)

    def set_trains(self, x: Array, trains: bool) -> None:
        if isinstance(x, torch.nn.Parameter):
            x.requires_grad_(trains and inexact(x))

    def replaying(self, arrays: Sequence[Array]) -> Any:
        return replicating(arrays)

    def concrete(self, x: Array) -> bool:
        return not torch.compiler.is_compiling() and _address(x) != 0

    def may_have_gradient(self, x: Array) -> bool:
        return x.requires_grad and torch.is_grad_enabled()

    def memory(self, x: Array) -> tuple[int, tuple[int, ...]] | None:
        address = _address(x)
        return (address, tuple(step * x.itemsize for step in x.stride())) if address else None

    def adds_in_order(self, function: str, x: Array, axes: Sequence[int]) -> bool:
        if x.is_cpu:
            return function.endswith("norm")
        # On CUDA, one thread goes down each column of a running sum along an outer axis.
        return function == "cumulative_sum" and axes[0] < x.ndim - 1

    def devices(self) -> Mapping[str, Any]:
        places = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        if torch.backends.mps.is_available():
            places.append("mps")
        return {place: torch.device(place) for place in (*places, "meta")}

    def parse(self, device: Any) -> str | None:
        if not isinstance(device, str | torch.device):
            return None
        place = str(torch.get_default_device() if device == "" else device)
        if place == "cuda" and torch.cuda.is_available():
            return f"cuda:{torch.cuda.current_device()}"
        place = place if place.startswith("cuda") else place.removesuffix(":0")
        return place if place in self.devices() else None

    def place(self, x: Array) -> str:
        if x.is_cpu:
            return "cpu"
        return f"cuda:{x.device.index}" if x.is_cuda else x.device.type

    def speed(self, place: str) -> int:
        return {"cuda": 30, "mps": 10, "cpu": 4}.get(place.partition(":")[0], 0)

    def holds_values(self, place: str) -> bool:
        return place != "meta"

    def dtypes(self, place: str) -> frozenset[str]:
        if place == "mps":  # see supportedFloatingType in ATen/native/mps/OperationUtils.h
            return DTYPES - {"float64", "complex128"}
        return _DTYPES

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, fill: Any) -> Array:
        if fill is None:
            return like.new_empty(shape, dtype=self.dtype(dtype))
        return like.new_full(shape, fill, dtype=self.dtype(dtype))

    def shares_host(self, place: str) -> bool:
        return place == "cpu"

    def to_host(self, x: Array) -> Host:
        if is_distributed(x):
            raise DeviceError(
                "is a DTensor, of which this rank has a part; pass its .full_tensor()"
            )
        name = self.dtype_name(x)
        if name in _AS_INTEGERS:
            bits = x.detach().resolve_neg().view(self.dtype(_AS_INTEGERS[name]))
            return bits.numpy(force=True).view(host_dtype(name))
        return x.numpy(force=True)  # detaches, and resolves the lazy conj and neg bits

    def from_host(self, host: Host, place: str) -> Array:
        name = host.dtype.name
        if name in _AS_INTEGERS:
            return self.from_host(host.view(_AS_INTEGERS[name]), place).view(self.dtype(name))
        if min(host.strides, default=0) < 0:  # a tensor can be neither reversed nor read-only
            host = host.copy()
        if place == "cpu" and host.flags.writeable:
            return torch.from_numpy(host)
        return torch.tensor(host, device=place)

    def move(self, x: Array, place: str, dtype: str) -> Array:
        source = x
        if self.dtype_name(x) not in self.dtypes(place):
            # Narrow first: MPS cannot even allocate float64 (ATen/mps/EmptyTensor.cpp).
            source = x.to(self.dtype(dtype))
        elif x.is_mps and dtype not in self.dtypes("mps"):
            # Leave first: one call that also widens raises, or writes nothing.
            source = x.to(place)
        moved = source.to(place, self.dtype(dtype), copy=source is x)
        return self.as_parameter(x, moved) if isinstance(x, torch.nn.Parameter) else moved

    @contextmanager
    def lend(self, x: Array, packed: bool) -> Iterator[Array]:
        # `Tensor.__dlpack__` refuses a tensor that is not on the current device.
        with torch.cuda.device_of(x):
            x = x.detach().resolve_conj().resolve_neg()  # DLPack drops the lazy bits
            if packed and not (x.is_contiguous() and x.data_ptr() % exchange.ALIGNMENT == 0):
                x = x.clone(memory_format=torch.contiguous_format)
            yield x

    def receive(
        self, x: Array, source: Backend, place: str, dtype: str, share: bool
    ) -> Array | None:
        if not (place.startswith("cuda") and exchange.on_cuda(x, source)):
            return None
        return exchange.carry(x, source, self, place, dtype, share)

    def as_parameter(self, old: Array, new: Array) -> Array:
        if new is old or not isinstance(new, torch.Tensor) or isinstance(new, torch.nn.Parameter):
            return new
        if (
            new.grad_fn is not None and derivative_depth.get()
        ):  # a new leaf would cut the gradient off
            return new
        trains = old.requires_grad and inexact(new)
        if not isinstance(old, torch.nn.Parameter):
            leaf = new.detach().requires_grad_(trains)
        elif type(new) is torch.Tensor:
            leaf = private.as_subclass(type(old), new.detach(), trains)
            vars(leaf).update(vars(old))
        else:
            leaf = torch.nn.Parameter(new.detach(), trains)
        if trains and old.is_leaf and old.grad is not None and old.shape == leaf.shape:
            leaf.grad = old.grad.detach().to(leaf.device, leaf.dtype, copy=True)
        if trains:
            private.copy_hooks(old, leaf)
        return leaf

    def arrange(self, x: Array, like: Array) -> Array:
        learns = like.requires_grad or isinstance(like, torch.nn.Parameter)
        x = self.as_parameter(like, x) if learns else x
        x.grad = None
        return x

    @private.unwatched()
    def revision(self, x: Array) -> Hashable:
        # A write through NumPy or `.data` leaves the version alone, so the values are read.
        if not self.concrete(x) or self.special(x):
            return None if x.is_inference() else x._version
        return (super().revision(x), x.requires_grad) if x.is_cpu else _Snapshot(x)

    @private.unwatched()
    def random_state(self, generator: Any = None) -> Hashable:
        if generator is None:
            cuda = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
            mps = [torch.mps.get_rng_state()] if torch.backends.mps.is_available() else []
            states = map(self.random_state, (torch.default_generator, *cuda))
            return *states, *(state.numpy().tobytes() for state in mps)
        if type(generator) is not torch.Generator:
            return None
        return generator.get_state().numpy().tobytes()

    def modes(self) -> Any:
        return (
            *(torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            *(torch.get_default_dtype(), torch.get_default_device()),
            *[torch.is_autocast_enabled(on) and torch.get_autocast_dtype(on) for on in _AUTOCAST],
            *(torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()),
            private.is_below_autograd(),  # where a copy of an outer tensor loses its gradient
        )

    def call_compiled(self, call: Any, f: Any, captures: Any, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling() and _TAKES_OPERATORS:
            from portarr_ext.torch.dynamo.calls import in_graph  # which imports dynamo, slowly

            refusal, result = in_graph(f, captures, args, kwargs)
            if refusal is None:
                return result
            private.break_graph(f"a function of portarr.compile runs between graphs, as {refusal}")
        elif not is_dynamo_compiling() and any(map(has_open_shape, leaves([args, kwargs]))):
            args, kwargs = fmap(with_fixed_shape, (args, kwargs))
        return torch.compiler.disable(call)(f, captures, args, kwargs)

    follows_python = staticmethod(torch.compiler.is_compiling)

    def recorder(self, arrays: Sequence[Array]) -> str | None:
        on_gpu = not torch.compiler.is_compiling() and torch.cuda.is_initialized()
        return user_graphs.recorder() if on_gpu else None

    def synchronize(self, arrays: Sequence[Array]) -> None:
        for device in {x.device for x in arrays if not (x.is_cpu or x.is_meta)}:
            with BETWEEN_CAPTURES:
                torch.accelerator.synchronize(device)

"""Programs on torch: a plan with kernels in it, unless torch itself must see the work."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from portarr.plugin import (
    Array,
    Arrays,
    Executable,
    Host,
    Program,
    Rows,
    Runner,
    Site,
    Subprogram,
    register_runner,
)
from portarr_ext.cuda import user_graphs
from portarr_ext.cuda.driver import missing
from portarr_ext.cuda.runner import CudaDevices
from portarr_ext.host.runner import HostRunner
from portarr_ext.lowering.lower import Target
from portarr_ext.torch import backend, foreach, private, shards, subprograms
from portarr_ext.torch.cuda import TorchDriver
from portarr_ext.torch.distributed import any_distributed, is_distributed
from portarr_ext.torch.memory import TensorMemory
from portarr_ext.torch.opaque import autocast_changes, opaque


class TorchRunner(HostRunner):
    gpu_type = "cuda"
    """The type of device whose tensors take CUDA kernels."""

    def __init__(self, gpus: CudaDevices) -> None:
        super().__init__(TensorMemory())
        self._gpus = gpus

    def target(self, site: Site, inputs: Arrays = ()) -> Target | str:
        kind, _, index = (site.place or "").partition(":")
        if kind == self.gpu_type:
            return missing(int(index or 0)) or self._gpus.target(int(index or 0))
        return super().target(site, inputs) if kind == "cpu" else f"{kind} has no kernels"

    def declines(self, program: Program, inputs: Arrays) -> str | None:
        tensors = [*inputs, *program.constants.values()]
        if autocast_changes(program, inputs[0].device.type):
            return "autocast would change the dtypes that a plan relies on"
        if inputs[0].is_meta:
            return "a meta tensor has no memory"
        if any_distributed(tensors):
            others = [x for x in tensors if not is_distributed(x)]
            return opaque(*others) or shards.declines(program, tensors)
        return opaque(*tensors)

    def followed(self, subprogram: Subprogram, inputs: Arrays) -> Arrays | None:
        if torch.compiler.is_compiling():  # an exporter would record the switch below
            return None
        with torch.no_grad():
            if self.declines(subprogram.bodies[0], inputs) or any_distributed(inputs):
                return None
        return subprograms.followed(subprogram, inputs)

    def can_branch(self, arrays: Arrays) -> bool:
        hidden = (x.is_meta or private.is_batched(x) for x in arrays)
        return not (torch.compiler.is_compiling() or any(hidden) or backend.recorder(arrays))

    def remat(self, body: Callable[..., Arrays], arrays: Arrays, again: bool) -> Arrays:
        if opaque() or not any(map(backend.may_have_gradient, arrays)):
            return body(*arrays)
        return checkpoint(body, *arrays, use_reentrant=False, preserve_rng_state=False)

    def guard(self, program: Program, arrays: Arrays) -> Callable[[list[Array]], bool]:
        in_full, alike = super().guard(program, arrays), private.guard(arrays)
        if alike is None or any_distributed([*arrays, *program.constants.values()]):
            return in_full
        learns = any(x.requires_grad for x in (*arrays, *program.constants.values()))
        kind, count, address = arrays[0].device.type, len(arrays), torch.Tensor.data_ptr
        casts = torch.amp.is_autocast_available(kind)

        def accepts(others: list[Array]) -> bool:
            quiet = not (opaque() or private.may_have_tangents())
            quiet = quiet and not (learns and torch.is_grad_enabled())
            if quiet and alike(*others) and not (casts and torch.is_autocast_enabled(kind)):
                return count == 1 or len({*map(address, others)}) == count or in_full(others)
            return in_full(others)

        return accepts

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        if any_distributed(inputs):
            return shards.prepare(program, inputs)
        if not inputs[0].is_cpu and (kind := inputs[0].device.type) != self.gpu_type:
            reason = f"torch's own calls; host kernels cannot read {kind} memory"
            return Runner().prepare(program, inputs)._replace(how=reason)
        prepare = functools.partial(super().prepare, program, inputs)
        if inputs[0].device.type != self.gpu_type:
            return prepare()
        executable = user_graphs.capturable(self._gpus.driver, prepare)
        if self._lacks_cuda(inputs[0]):
            steps = any(_takes_foreach(node.primitive) for node in program.nodes)
            calls = "torch._foreach calls" if steps else "torch's own calls"
            reason = f"{calls}; {missing(inputs[0].device.index or 0)}"
            return executable._replace(how=reason, kind="native")
        return executable

    def _lacks_cuda(self, x: Array) -> bool:
        return x.device.type == self.gpu_type and bool(missing(x.device.index or 0))

    def numbers(self, values: Host, like: Array) -> Array:
        if like.is_cpu and values.dtype.kind != "V":
            return torch.from_numpy(values)
        if like.device.type == self.gpu_type and not (
            self._lacks_cuda(like) or is_distributed(like)
        ):
            return self._gpus.numbers(values, like)
        return super().numbers(values, like)

    def rows(
        self, group: Rows, body: Callable[..., Arrays], table: Sequence[Arrays]
    ) -> list[Arrays]:
        if any(map(any_distributed, table)):
            return shards.rows(group, body, table)
        if _takes_foreach(group) and self._lacks_cuda(table[0][0]) and not opaque(*table[0]):
            return foreach.by_columns(group.bodies[0], table, group.shared)
        return super().rows(group, body, table)


def _takes_foreach(group: object) -> bool:
    if not (isinstance(group, Rows) and group.is_step):
        return False
    return group.elementwise_body is group.bodies[0]


register_runner("torch", TorchRunner(CudaDevices(TorchDriver(backend))))

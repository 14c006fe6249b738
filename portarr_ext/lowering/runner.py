"""The runner of any backend for which portarr generates kernels."""

from collections.abc import Sequence
from typing import Any

from portarr.plugin import Arrays, Executable, Program, Runner, Site
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.routine import Memory
from portarr_ext.lowering.segments import segmented


class KernelRunner(Runner):
    """Runs a plan in which each run of nodes that a target takes is one call of its kernels."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    def target(self, site: Site, inputs: Arrays = ()) -> Target | str:
        """What programs at that site are lowered for, or else the reason why nothing is."""
        raise NotImplementedError

    def lowers(self, site: Site, op: Any, args: Sequence[Any]) -> bool:
        target = self.target(site)
        return isinstance(target, Target) and not target.limit and target.lowers(op, args)

    def with_kernels(self, program: Program) -> Program:
        target = self.target(program.site)
        return segmented(program, target, self.memory) if isinstance(target, Target) else program

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        executable, target = super().prepare(program, inputs), self.target(program.site, inputs)
        reason = target.limit if isinstance(target, Target) else target
        return (
            executable._replace(how=f"the backend's own calls; {reason}") if reason else executable
        )

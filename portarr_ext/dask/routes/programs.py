"""Programs on Dask, which stay lazy."""

from collections.abc import Callable, Sequence

from portarr.plugin import Arrays, Executable, Program, Rows, Runner, only_groups, register_runner
from portarr_ext.dask.rows import in_chunks


class DaskRunner(Runner):
    def declines(self, program: Program, inputs: Arrays) -> str | None:
        if only_groups(program):
            return None
        return "each primitive joins Dask's graph, by a route that suits its chunks"

    def prepare(self, program: Program, inputs: Arrays) -> Executable:
        planned, run, _, _ = super().prepare(program, inputs)
        groups = (node.primitive for node in planned.nodes)
        if all(not isinstance(x, Rows) or x.elementwise_body for x in groups):
            return Executable(planned, run, "the host's fused kernel in each chunk", "kernel")
        return Executable(planned, run, "Dask's own functions", "native")

    def rows(
        self, group: Rows, body: Callable[..., Arrays], table: Sequence[Arrays]
    ) -> list[Arrays]:
        if (elementwise := group.elementwise_body) is None:
            return super().rows(group, body, table)
        pairs = zip(table, group.shapes, strict=True)
        return [
            body(*row) if 0 in shape else in_chunks(group, elementwise, row, shape)
            for row, shape in pairs
        ]


register_runner("dask", DaskRunner())

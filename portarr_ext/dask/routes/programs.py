"""Programs on Dask, which stay lazy."""

from portarr.program.runner import Arrays, Runner, register_runner


class DaskRunner(Runner):
    def declines(self, inputs: Arrays) -> str | None:
        return "each primitive joins Dask's graph, by a route that suits its chunks"


register_runner("dask", DaskRunner())

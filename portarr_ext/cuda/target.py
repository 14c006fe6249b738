"""A CUDA device as what programs are lowered for. Its regions run between the library's calls."""

from collections.abc import Callable, Sequence
from typing import Any

from portarr.plugin import Array, constant
from portarr_ext.cuda import regions
from portarr_ext.cuda.driver import Driver
from portarr_ext.cuda.functions import LACKING
from portarr_ext.cuda.source import assemble
from portarr_ext.lowering import rules
from portarr_ext.lowering.lower import Target
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.steps import Nest, Step, Store, Term
from portarr_ext.lowering.views import Buffer, Counting, View

_LEFT = (
    "matmul",
    "linear",
    "conv",
    "attention",
    "pool",
    "top_k",
    "scatter",
    "embedding_grad",
    "resize_grad",
)
"""In the names of the operations that keep their own routes."""


class CudaTarget(Target):
    parts, largest_constant = 512, 1 << 12

    def __init__(self, driver: Driver) -> None:
        super().__init__("CUDA kernels", rules.SHARED)
        self.driver = driver

    def computes(self, function: str, dtype: str, size: int) -> bool:
        return function not in LACKING or (function != "floor_divide" and "float" in dtype)

    def lowers(self, primitive: Any, args: Sequence[Any]) -> bool:
        return not any(x in primitive.name for x in _LEFT) and super().lowers(primitive, args)

    def built(self, placed: Placed, given: Sequence[Buffer]) -> Callable[[Any, Array], None]:
        return _Launches(self.driver, placed, given)


def _as_nest(step: Step) -> Nest:
    if type(step) is Nest:
        return step
    x, y = (View.of(own.source, own.dtype, [own.size]) for own in (*step.reads, *step.writes))
    return Nest(
        [x], [y], [x.size] * (x.size > 1), [False], (Term("load", x.dtype, (), 0),), [], (Store(0),)
    )


class _Launches:
    """The kernels of one run of nodes, which are one source."""

    def __init__(self, driver: Driver, placed: Placed, given: Sequence[Buffer]) -> None:
        self._driver, self._arena = driver, placed.size
        self._hosts = [x for x in placed.outside if x.constant is not None]
        self._constants: list[Array] | None = None
        slots = {x: slot for slot, x in enumerate([*given, *self._hosts], 1)}

        def place(x: View) -> tuple[int, int]:
            start = placed.offsets.get(x.source)
            slot = slots[placed.outside[x.source]] if start is None else 0
            return slot, (start or 0) + x.offset * x.source.itemsize

        names: dict[str, str] = {}
        self._launches, nests = [], [*map(_as_nest, placed.steps)]
        for nest in nests:
            text, blocks, threads = regions.kernel(nest)
            places = [place(x) for x in nest.operands if x.source is not Counting]
            self._launches.append(
                (names.setdefault(text, f"region{len(names)}"), blocks, threads, places)
            )
        dtypes = {term.dtype for nest in nests for term in nest.terms}
        dtypes |= {y.source.dtype for nest in nests for y in nest.writes}
        kernels = (f'extern "C" __global__ void {name}{text}' for text, name in names.items())
        self._source = "\n".join([assemble(dtypes, {}), *kernels, ""])

    def __call__(self, addresses: Any, like: Array) -> None:
        driver, backend = self._driver, self._driver.backend
        if self._constants is None:
            own = [constant(x.constant, like, x.dtype) for x in self._hosts]
            backend.synchronize(own)  # a later call may be on another stream
            self._constants = own
        # Freed at once, as both libraries' allocators reuse memory in the stream's order.
        arena = driver.empty(like, (max(self._arena, 1),), "uint8")
        starts = [driver.address(arena), *addresses.tolist(), *map(driver.address, self._constants)]
        for name, blocks, threads, places in self._launches:
            args = [starts[slot] + offset for slot, offset in places]
            driver.launch(like, self._source, name, blocks, *args, threads=threads)

"""A lowered program as a list of launches, which a CUDA graph replays in one call."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.cache import Plans
from portarr.plugin import Array, Host, constant
from portarr_ext.cuda import regions, table
from portarr_ext.cuda.contract import Contraction
from portarr_ext.cuda.driver import THREADS, Driver
from portarr_ext.cuda.source import C_TYPES, assemble
from portarr_ext.cuda.terms import Kernel
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.steps import Nest, Step, Table, Turn, as_nest
from portarr_ext.lowering.views import Buffer, Counting, View

_FEW = 2
"""Up to this many launches are quicker one by one than as a graph with a table of addresses."""
_VECTOR = 16
"""The bytes of a vector load."""

Place = tuple[int, int]
"""A slot, and the bytes from its address. The arena has the first slot."""
_NUMBER = -1
"""The slot whose address is 0, so that a place in it is a plain number."""


class _Launch(NamedTuple):
    name: str
    blocks: int
    threads: int
    places: Host


def _up_to_its_end(start: Turn, steps: Iterator[Step]) -> Iterator[Step]:
    for step in steps:
        if type(step) is Turn and step.start is start:
            return
        yield step


class _Listing:
    """The launches in order, with loops written out, and the one source of their kernels."""

    def __init__(self, placed: Placed, slots: dict[Buffer, int], aligned: bool) -> None:
        """With `aligned`, every slot that a tile reads is fit for vector loads."""
        self._placed, self._slots, self._aligned = placed, slots, aligned
        self._moving: dict[Buffer, Place] = {}
        self._names: dict[str, str] = {}
        self._kernels: dict[Any, tuple[str, Kernel, list[View]]] = {}
        self._dtypes: set[str] = set()
        self.launches = [*self._launches(placed.steps)]
        kernels = (text.replace("NAME", name, 1) for text, name in self._names.items())
        self.source = "\n".join([assemble(self._dtypes, {}, "region", "tile"), *kernels])

    def _home(self, source: Buffer) -> Place:
        start = self._placed.offsets.get(source)
        return (self._slots[self._placed.outside[source]], 0) if start is None else (0, start)

    def _place(self, x: View) -> Place:
        slot, start = self._moving.get(x.source) or self._home(x.source)
        return slot, start + x.offset * x.source.itemsize

    def _launches(self, steps: Sequence[Step]) -> Iterator[_Launch]:
        rest = iter(steps)
        for step in rest:
            if type(step) is Table:
                yield from self._table(step)
                continue
            if type(step) is not Turn:
                name, kernel, operands = self._kernel(step)
                places = np.array([*map(self._place, operands)])
                yield _Launch(name, kernel.blocks, kernel.threads, places)
                continue
            body = [*_up_to_its_end(step, rest)]
            for turn in range(step.count):
                for moving, first, apart in step.slices:
                    slot, start = self._place(first)
                    self._moving[moving] = slot, start + turn * apart
                yield from self._launches(body)

    def _kernel(self, step: Step) -> tuple[str, Kernel, list[View]]:
        factors = step.reads[:2] if isinstance(step, Contraction) else ()
        aligned = [self._aligned and not self._place(x)[1] % _VECTOR for x in factors]
        if (key := (step, *aligned)) not in self._kernels:
            if isinstance(step, Contraction):
                nest, kernel = step.epilogue, step.kernel(aligned)
            else:
                kernel = regions.kernel(nest := as_nest(step))
            used = {*step.buffers()}
            pointers = {
                n: x
                for n, x in enumerate(kernel.operands)
                if x.source is not Counting and (x.source.within or x.source) in used
            }
            columns = {n: [x] for n, x in pointers.items()}
            addresses = [f"operands[{at}]" for at in range(len(pointers))]
            call = self._call(nest, columns, addresses, kernel.lines)
            name = self._named(kernel.threads, len(pointers), call)
            self._kernels[key] = name, kernel, [*pointers.values()]
        return self._kernels[key]

    def _table(self, step: Table) -> Iterator[_Launch]:
        """A table's launches. Each is given its rows' first blocks, sizes and operands."""
        columns = {n: xs for n, xs in enumerate(step.columns) if xs[0].source is not Counting}
        shared = [n for n, xs in columns.items() if all(x is xs[0] for x in xs)]
        others = [n for n in columns if n not in shared]
        room = max(1, (table.MOST_OPERANDS - len(shared)) // (2 + len(others)))
        room = 1 if len(step.sizes) == 1 else room
        at = {n: f"{(2 + i) * room} + row" for i, n in enumerate(others)}
        at |= {n: str(i) for i, n in enumerate(shared, (2 + len(others)) * room)}
        lines = [
            f"const int row = row_of_block<{room}>(operands.each);",
            "const i64 piece = blockIdx.x - operands.each[row].offset;",
            f"const i64 size = operands.each[{room} + row].offset;",
            *self._call(
                step.nest, columns, [f"operands[{at[n]}]" for n in columns], table.lines(step)
            ),
        ]
        name = self._named(THREADS, (2 + len(others)) * room + len(shared), lines)
        for start in range(0, len(step.sizes), room):
            sizes = step.sizes[start : start + room]
            *firsts, blocks = itertools.accumulate([0, *(-(-size // step.piece) for size in sizes)])
            parts = [[(_NUMBER, number) for number in numbers] for numbers in (firsts, sizes)]
            parts += [[*map(self._place, columns[n][start : start + room])] for n in others]
            padding = [(_NUMBER, blocks)] * (room - len(sizes))  # rows that no block has
            places = [place for part in parts for place in (*part, *padding)]
            places += [self._place(columns[n][0]) for n in shared]
            yield _Launch(name, blocks, THREADS, np.array(places))

    def _call(
        self,
        nest: Nest,
        columns: Mapping[int, Sequence[View]],
        addresses: Sequence[str],
        lines: Iterable[str],
    ) -> list[str]:
        """These lines as a function, called at once, with a pointer for each operand's views."""
        written = range(len(nest.reads), len(nest.operands))
        homes = {
            n: {self._home(x.source.within or x.source) for x in xs} for n, xs in columns.items()
        }
        self._dtypes |= {x.dtype for x in nest.terms} | {
            xs[0].source.dtype for xs in columns.values()
        }
        declared, given = [], []
        for (n, xs), address in zip(columns.items(), addresses, strict=True):
            kind = f"{'const ' * (n not in written)}{C_TYPES[xs[0].source.dtype]}*"
            alike = [other for other, home in homes.items() if not home.isdisjoint(homes[n])]
            apart = alike == [n] or not any(other in written for other in alike)
            declared.append(f"{kind}{' __restrict__' * apart} p{n}")
            given.append(f"({kind}){address}")
        return [f"[&]({', '.join(declared)}) {{", *lines, f"}}({', '.join(given)});"]

    def _named(self, threads: int, operands: int, lines: Sequence[str]) -> str:
        """The name of the kernel that has these lines."""
        head = f'extern "C" __global__ __launch_bounds__({threads}) void NAME'
        parameter = f"const __grid_constant__ Operands<{operands}> operands"
        text = "\n  ".join([f"{head}({parameter}) {{", *lines]) + "\n}\n"
        return self._names.setdefault(text, f"step{len(self._names)}")


class _Local(threading.local):
    def __init__(self) -> None:
        self.graphs = Plans[tuple[Array, Callable[[Any], None]]](signatures=8)


class Launches:
    """Runs the steps, given the addresses of the buffers that it was told of."""

    def __init__(self, driver: Driver, placed: Placed, given: Sequence[Buffer]) -> None:
        self._driver, self._arena = driver, (max(placed.size, 1),)
        self._hosts = [x for x in placed.outside if x.constant is not None]
        self._constants: tuple[list[Array], list[int]] | None = None
        slots = {x: slot for slot, x in enumerate([*given, *self._hosts], 1)}
        self._listing = functools.cache(functools.partial(_Listing, placed, slots))
        self._local = _Local()
        factors = (
            x for step in placed.steps if isinstance(step, Contraction) for x in step.reads[:2]
        )
        homes = (placed.outside.get(x.source.within or x.source) for x in factors)
        self._vectored = np.array([0, *(slots[x] for x in homes if x is not None)])

    def __call__(self, addresses: Any, like: Array) -> None:
        driver = self._driver
        if self._constants is None:
            arrays = [constant(x.constant, like, x.dtype) for x in self._hosts]
            driver.backend.synchronize(arrays)  # a later call may be on another stream
            self._constants = arrays, [*map(driver.address, arrays)]
        # Freed at once, as both libraries' allocators reuse memory in the stream's order.
        arena = driver.empty(like, self._arena, "uint8")
        starts = np.array([driver.address(arena), *addresses.tolist(), *self._constants[1], 0])
        listing = self._listing(not np.bitwise_or.reduce(starts[self._vectored]) % _VECTOR)
        with driver.current(like):
            stream = driver.stream(like)
            # The user's own graph can take in kernels, but no other graph.
            if len(listing.launches) <= _FEW or stream.is_capturing():
                self._start(listing, np.zeros_like(starts), starts, stream)
                return
            slots, replay = self._graph(listing, like, len(starts), stream)
            driver.upload(starts, driver.address(slots), stream)
            replay(stream)

    def _start(self, listing: _Listing, slots: Host, starts: Host, stream: Any) -> None:
        for name, blocks, threads, places in listing.launches:
            operands = np.stack([slots[places[:, 0]], starts[places[:, 0]] + places[:, 1]], axis=1)
            argument = np.frombuffer(operands, f"V{operands.nbytes}")
            self._driver.start(listing.source, name, blocks, threads, (argument,), stream)

    def _graph(
        self, listing: _Listing, like: Array, count: int, stream: Any
    ) -> tuple[Array, Callable[[Any], None]]:
        """A table, and the graph that reads it. Each thread and stream has its own."""
        graphs = self._local.graphs
        if found := graphs.get(key := (listing, stream.ptr)):
            return found[0]
        driver = self._driver
        memory = driver.empty(like, (count,), "int64")
        slots = driver.address(memory) + 8 * np.arange(count)
        start = functools.partial(self._start, listing, slots, np.zeros_like(slots))
        names = {launch.name for launch in listing.launches}
        return graphs.add(key, (memory, driver.recorded(listing.source, names, start)))

"""A function of views as a function of a backend's arrays."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import Type, refilled
from portarr.fusion.table import TableCompiler, collide
from portarr.plugin import Array, Host, backend_of, constant, host_dtype
from portarr_ext.lowering.axes import dense
from portarr_ext.lowering.lower import Lowering, Target, form_of, typed
from portarr_ext.lowering.steps import Copy
from portarr_ext.lowering.views import Buffer, View

Strides = tuple[int, ...]


class Memory:
    """A backend's arrays, reached as its fusion compiler reaches them."""

    def __init__(self, compiler: TableCompiler) -> None:
        self._compiler, self.addresses, self.wrote = compiler, compiler.addresses, compiler.wrote
        self.pointers, self.writable = compiler.pointers, compiler.writable

    def strided(self, x: Array) -> tuple[Array, int, Strides]:
        """`x` or else a copy, the address of its first element, and its strides in elements."""
        first = self.addresses([x[(0,) * x.ndim + (...,)]], False)[0]
        memory, size = backend_of(x).memory(x), x.dtype.itemsize
        if first and memory and not any(stride % size for stride in memory[1]):
            return x, first, tuple([stride // size for stride in memory[1]])
        return (x := self._compiler.tidy(x)), self.addresses([x], False)[0], ()

    def numbers(self, like: Array, values: Host) -> Array:
        """A few numbers as an array beside `like`."""
        return constant(values, like, values.dtype.name)

    def new(self, like: Array, made: Sequence[Type]) -> list[Array]:
        empty = self._compiler.empty
        return [empty([like], [shape], dtype)[0] for shape, dtype in made]


class _Variant(NamedTuple):
    """For inputs that are laid out in one way."""

    run: Callable[[Any, Array], None]
    form: Any
    new: Sequence[Type]
    results: Sequence[int]
    """The position of each among the inputs and then the new arrays."""
    written: Sequence[int]
    orders: dict[int, tuple[int, ...]]
    """For each result that is a transpose of a new array, its axes among that array's."""


class Routine:
    """`f(lowering, *views)`, for arrays of these types. Its results are contiguous.

    They are new, except that one which `over` pairs with an input is written to that input, if
    that is contiguous and writable, and shares its memory with no other.
    """

    def __init__(
        self,
        target: Target,
        memory: Memory,
        f: Callable[..., Any],
        types: Sequence[Type],
        over: Mapping[int, int] | None = None,
        eager: bool = False,
        any_order: bool = False,
    ) -> None:
        """With `any_order`, results keep the order of axes in which they are computed."""
        self._eager, self._any_order = eager, any_order
        self._target, self._memory, self._f = target, memory, f
        self._types, self._over = types, dict(over or {})
        self._spare = tuple(self._over.values())
        self._items = np.array([host_dtype(dtype).itemsize for _, dtype in types])
        self._bytes = self._items * [math.prod(shape) for shape, _ in types]
        self._writes = np.isin(np.arange(len(types)), self._spare)
        self._usual: _Variant | None = None
        self._others = Plans[_Variant](signatures=16)

    def __call__(self, *arrays: Array) -> Any:
        memory, spare = self._memory, self._spare
        found = memory.addresses(arrays, False)
        usual = np.count_nonzero(found) == len(arrays)
        if usual and spare:
            usual = memory.writable([arrays[i] for i in spare])
            usual = usual and not collide(found, self._bytes, self._writes)
        if usual:
            variant = self._usual = self._usual or self._variant({}, spare)
        else:
            arrays, variant = self._unusual(arrays, found)
        new = memory.new(arrays[0], variant.new)
        if new:
            found = np.concatenate([found, memory.pointers(new)])
        variant.run(found, arrays[0])
        if variant.written:
            memory.wrote([arrays[i] for i in variant.written])
        results = [*map([*arrays, *new].__getitem__, variant.results)]
        for i, order in variant.orders.items():
            results[i] = backend_of(results[i]).xp.permute_dims(results[i], order)
        return refilled(variant.form, iter(results))

    def _unusual(self, arrays: Sequence[Array], found: Host) -> tuple[tuple[Array, ...], _Variant]:
        """The arrays to read, and the variant for them. It fills in the addresses that are 0."""
        given, strides, lowest, spans = [*arrays], {}, found.copy(), self._bytes.copy()
        spare = tuple([i for i in self._spare if found[i] and self._memory.writable([arrays[i]])])
        for i in np.flatnonzero(found == 0).tolist():
            given[i], found[i], strides[i] = self._memory.strided(arrays[i])
            lowest[i] = found[i]
            if spare and strides[i]:
                reaches = np.subtract(self._types[i].shape, 1) * strides[i] * self._items[i]
                lowest[i] += reaches[reaches < 0].sum()
                spans[i] = abs(reaches).sum() + self._items[i]
        spare = () if spare and collide(lowest, spans, self._writes) else spare
        known = self._others.get(key := (spare, *strides.items()))
        return (*given,), known[0] if known else self._others.add(
            key, self._variant(strides, spare)
        )

    def _variant(self, strides: dict[int, Strides], spare: Sequence[int]) -> _Variant:
        lowering, views = Lowering(self._target, self._eager), []
        for i, (shape, dtype) in enumerate(self._types):
            # A count of 0 keeps a strided view from passing for the whole of a buffer.
            source = Buffer(dtype, 0 if strides.get(i) else math.prod(shape))
            views.append(View.of(source, dtype, shape, strides.get(i, ())))
        made = self._f(lowering, *views)
        inputs, tidy, orders = [x.source for x in views], [], {}
        for i, y in enumerate(_views_in(made)):
            steps = dense(y.shape, lowering.order(y) if self._any_order else ())
            order = np.argsort([-step for step in steps], kind="stable").tolist()
            if order != sorted(order):
                orders[i] = tuple(np.argsort(order).tolist())
            tidy.append(lowering.tidy(y.permuted(order)))
        # These copies come last, when nothing reads the inputs any more. Most turn out needless.
        for i, x in ((i, views[at]) for i, at in self._over.items() if at in spare):
            lowering.add(Copy([tidy[i]], [last := x.twin()]))
            lowering.tied.append([x.source, last.source])
            tidy[i] = last
        placed = lowering.placed(inputs, [y.source for y in tidy], [inputs[i] for i in spare])
        new = [y for y in tidy if placed.outside[y.source] is y.source]
        given = [*inputs, *(y.source for y in new)]
        positions = {x: i for i, x in enumerate(given)}
        results = [positions[placed.outside[y.source]] for y in tidy]
        written = [i for i in results if i < len(inputs)]
        run = self._target.built(placed, given)
        return _Variant(run, form_of(made), [*map(typed, new)], results, written, orders)


def _views_in(result: Any) -> Iterator[View]:
    if type(result) is View:
        yield result
    elif isinstance(result, tuple | list):
        for part in result:
            yield from _views_in(part)

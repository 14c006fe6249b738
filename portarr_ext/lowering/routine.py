"""A function of views as a function of a backend's arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import Type
from portarr.fusion.table import TableCompiler
from portarr.plugin import Array, backend_of
from portarr_ext.lowering.axes import dense
from portarr_ext.lowering.lower import Lowering, Target, refilled, typed, views_in
from portarr_ext.lowering.views import Buffer, View

Strides = tuple[int, ...]


class Memory:
    """A backend's arrays, reached as its fusion compiler reaches them."""

    def __init__(self, compiler: TableCompiler) -> None:
        self._compiler, self.addresses, self.wrote = compiler, compiler.addresses, compiler.wrote

    def strided(self, x: Array) -> tuple[Array, int, Strides]:
        """`x` or else a copy, the address of its first element, and its strides in elements."""
        first = self.addresses([x[(0,) * x.ndim + (...,)]], False)[0]
        memory, size = backend_of(x).memory(x), x.dtype.itemsize
        if first and memory and not any(stride % size for stride in memory[1]):
            return x, first, tuple([stride // size for stride in memory[1]])
        return (x := self._compiler.tidy(x)), self.addresses([x], False)[0], ()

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

    They are new, except that one may take the memory of a `spare` input.
    """

    def __init__(
        self,
        target: Target,
        memory: Memory,
        f: Callable[..., Any],
        types: Sequence[Type],
        spare: Sequence[int] = (),
        eager: bool = False,
        any_order: bool = False,
    ) -> None:
        """With `any_order`, results keep the order of axes in which they are computed."""
        self._eager, self._any_order = eager, any_order
        self._target, self._memory, self._f = target, memory, f
        self._types, self._spare = types, tuple(spare)
        self._usual: _Variant | None = None
        self._others = Plans[_Variant](signatures=16)

    def __call__(self, *arrays: Array) -> Any:
        memory, spare = self._memory, self._spare
        found = memory.addresses(arrays, False)
        if spare and not memory.addresses([arrays[i] for i in spare], True).all():
            spare = ()
        if spare is self._spare and np.count_nonzero(found) == len(arrays):
            variant = self._usual = self._usual or self._variant({}, spare)
        else:
            given, strides = [*arrays], {}
            for i in np.flatnonzero(found == 0).tolist():
                given[i], found[i], strides[i] = memory.strided(arrays[i])
            key, arrays = (spare, *strides.items()), tuple(given)
            known = self._others.get(key)
            variant = known[0] if known else self._others.add(key, self._variant(strides, spare))
        new = memory.new(arrays[0], variant.new)
        variant.run(
            np.concatenate([found, memory.addresses(new, True)]) if new else found, arrays[0]
        )
        if variant.written:
            memory.wrote([arrays[i] for i in variant.written])
        results = [*map([*arrays, *new].__getitem__, variant.results)]
        for i, order in variant.orders.items():
            results[i] = backend_of(results[i]).xp.permute_dims(results[i], order)
        return refilled(variant.form, iter(results))

    def _variant(self, strides: dict[int, Strides], spare: Sequence[int]) -> _Variant:
        lowering, views = Lowering(self._target, self._eager), []
        for i, (shape, dtype) in enumerate(self._types):
            # A count of 0 keeps a strided view from passing for the whole of a buffer.
            source = Buffer(dtype, 0 if strides.get(i) else math.prod(shape))
            views.append(View.of(source, dtype, shape, strides.get(i, ())))
        made = self._f(lowering, *views)
        inputs, tidy, orders = [x.source for x in views], [], {}
        for i, y in enumerate(views_in(made)):
            steps = dense(y.shape, lowering.order(y) if self._any_order else ())
            order = np.argsort([-step for step in steps], kind="stable").tolist()
            if order != sorted(order):
                orders[i] = tuple(np.argsort(order).tolist())
            tidy.append(lowering.tidy(y.permuted(order)))
        placed = lowering.placed(inputs, [y.source for y in tidy], [inputs[i] for i in spare])
        new = [y for y in tidy if placed.outside[y.source] is y.source]
        given = [*inputs, *(y.source for y in new)]
        positions = {x: i for i, x in enumerate(given)}
        results = [positions[placed.outside[y.source]] for y in tidy]
        form = refilled(made, map(typed, tidy))
        written = [i for i in results if i < len(inputs)]
        return _Variant(
            self._target.built(placed, given), form, [*map(typed, new)], results, written, orders
        )

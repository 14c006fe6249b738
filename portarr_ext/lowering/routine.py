"""A function of views as a function of a backend's arrays."""

import bisect
import itertools
import math
import operator
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from portarr.dispatch.cache import Plans
from portarr.dispatch.interpreter import refilled
from portarr.plugin import Array, Arrays, Slot, Type, backend_of, host_dtype
from portarr.tree.collector import uncollected
from portarr.tree.flat import picker
from portarr_ext.lowering.axes import dense
from portarr_ext.lowering.lower import Lowering, Target, form_of, typed
from portarr_ext.lowering.steps import Copy
from portarr_ext.lowering.views import Buffer, View

Strides: TypeAlias = tuple[int, ...]
Addresses: TypeAlias = "array[int]"


class Memory:
    """How kernels reach one library's arrays."""

    overwrites = True
    """Whether a kernel may ever write to an array that it was given."""

    def addresses(self, arrays: Arrays, new: Arrays = ()) -> Addresses:
        """The address of each array, or 0 unless it is contiguous and aligned. `new` ones are."""
        raise NotImplementedError

    def allocator(self, made: Sequence[Type]) -> Callable[[Array], list[Array]]:
        """A function that makes contiguous arrays of these types, beside a given array."""
        raise NotImplementedError

    def tidy(self, x: Array) -> Array:
        """A contiguous copy of `x`."""
        raise NotImplementedError

    def writable(self, arrays: Arrays) -> bool:
        """Whether all of these may be written."""
        return True

    def wrote(self, arrays: Arrays) -> None:
        """Tell the library that these inputs were overwritten."""

    def strided(self, x: Array) -> tuple[Array, int, Strides]:
        """`x` or else a copy, the address of its first element, and its strides in elements."""
        first = self.addresses([x[(0,) * x.ndim + (...,)]])[0]
        memory, size = backend_of(x).memory(x), x.dtype.itemsize
        if first and memory and not any(stride % size for stride in memory[1]):
            return x, first, tuple([stride // size for stride in memory[1]])
        return (x := self.tidy(x)), self.addresses([x])[0], ()


class _Overlaps:
    """Tells whether the inputs that are to be written share memory with any input."""

    def __init__(self, count: int, written: Sequence[int]) -> None:
        self._read = sorted({*range(count)} - {*written})
        self.of_written, self._of_read = picker(written), picker(self._read)
        self._last: tuple[object, list[int], Iterable[int]] = None, [], ()
        """What was last found apart: the written spans, their edges in order, and the others."""

    def among(self, starts: Sequence[int], sizes: Sequence[int]) -> bool:
        # A training loop has most of its arrays at the same addresses in every step.
        written, read = self.of_written(starts), self._of_read(starts)
        known, edges, cleared = self._last
        if (written, sizes) != known:
            ends = map(operator.add, written, self.of_written(sizes))
            edges = [*itertools.chain.from_iterable(sorted(zip(written, ends, strict=True)))]
            if edges != sorted(edges):
                return True
            cleared = itertools.repeat(-1)
        for i in itertools.compress(self._read, map(operator.ne, read, cleared)):
            at = bisect.bisect_right(edges, starts[i])
            if at % 2 or (at < len(edges) and edges[at] < starts[i] + sizes[i]):
                return True
        self._last = (written, sizes), edges, read
        return False


class _Variant(NamedTuple):
    """The kernels for inputs that are laid out in one way."""

    run: Callable[[Addresses, Array], None]
    allocate: Callable[[Array], list[Array]]
    written: Callable[[Arrays], Arrays] | None
    """What picks the inputs that are overwritten, if any are."""
    results: Callable[[Arrays], Arrays] | None
    """What picks them from the inputs and then the new arrays; None if they are the new."""
    orders: dict[int, tuple[int, ...]]
    """For each result that is a transpose of a new array, its axes among that array's."""
    form: Any
    """What the function returned, unless that is a flat tuple."""


class Routine:
    """`f(lowering, *views)`, for arrays of these types.

    Its results are new and contiguous, except that one which `over` pairs with an input is written
    to that input, if that is writable, has no gaps, and shares its memory with no other.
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
        self._bytes = [math.prod(shape) * host_dtype(dtype).itemsize for shape, dtype in types]
        self._overlaps = _Overlaps(len(types), self._spare)
        self._usual: _Variant | None = None
        self._variants = Plans[_Variant](signatures=16)

    def run(self, *arrays: Array) -> Any:
        memory, variant = self._memory, self._usual
        if variant is not None:
            new = variant.allocate(arrays[0])
            found = memory.addresses(arrays, new)
        if variant is None or 0 in found or (self._spare and not self._may_write(arrays, found)):
            new = []  # so that two sets of results are never held
            arrays, found, variant = self._for_any_layout(arrays)
            found += memory.addresses((), new := variant.allocate(arrays[0]))
        run, _, written, of_results, orders, form = variant
        run(found, arrays[0])
        if written:
            memory.wrote(written(arrays))
        results = new if of_results is None else [*of_results([*arrays, *new])]
        for i, order in orders.items():
            results[i] = backend_of(results[i]).xp.permute_dims(results[i], order)
        return results if form is None else refilled(form, iter(results))

    def _may_write(self, arrays: Arrays, found: Addresses) -> bool:
        if self._overlaps.among(found, self._bytes):
            return False
        return self._memory.writable(self._overlaps.of_written(arrays))

    def _for_any_layout(self, arrays: Arrays) -> tuple[tuple[Array, ...], Addresses, _Variant]:
        """The arrays to read, their addresses, and the variant for them."""
        memory, given, strides = self._memory, [*arrays], dict[int, Strides]()
        found = memory.addresses(arrays)
        lowest, spans, gapless = [*found], [*self._bytes], {*range(len(arrays))}
        for i in [i for i, address in enumerate(found) if not address]:
            given[i], found[i], strides[i] = memory.strided(arrays[i])
            shape, size = self._types[i].shape, given[i].dtype.itemsize
            reaches = [(n - 1) * step * size for n, step in zip(shape, strides[i], strict=False)]
            lowest[i] = found[i] + sum(reach for reach in reaches if reach < 0)
            spans[i] = sum(map(abs, reaches)) + size if strides[i] else spans[i]
            if not _is_transposed(shape, strides[i]):
                gapless.remove(i)
        spare = tuple([i for i in self._spare if i in gapless and memory.writable([arrays[i]])])
        spare = () if spare and self._overlaps.among(lowest, spans) else spare
        known = self._variants.get(key := (spare, *strides.items()))
        variant = known[0] if known else self._variants.add(key, self._variant(strides, spare))
        if spare == self._spare and not strides:
            self._usual = variant
        return (*given,), found, variant

    @uncollected
    def _variant(self, strides: dict[int, Strides], spare: Sequence[int]) -> _Variant:
        lowering, views = Lowering(self._target, self._eager), []
        for i, (shape, dtype) in enumerate(self._types):
            # A count of 0 keeps a view with gaps from passing for the whole of a buffer.
            gaps = strides.get(i) and not _is_transposed(shape, strides[i])
            source = Buffer(dtype, 0 if gaps else math.prod(shape))
            views.append(View.of(source, dtype, shape, strides.get(i, ())))
        made, inputs = self._f(lowering, *views), [x.source for x in views]
        writable, taken = {*spare}, {*inputs}
        over = {i: views[at] for i, at in self._over.items() if at in writable}
        results, orders = [], {}
        for i, y in enumerate(_views_in(made)):
            if self._any_order and i not in over:
                steps = dense(y.shape, lowering.order(y))
                order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
                if order != sorted(order):
                    orders[i], y = tuple(map(order.index, sorted(order))), y.permuted(order)
            results.append(lowering.apart(y, over.get(i), taken))
        # These copies come last, when nothing reads the inputs any more. Most turn out needless.
        for i, x in over.items():
            lowering.add(Copy([results[i]], [last := x.twin()]))
            lowering.tied.append([x.source, last.source])
            results[i] = last
        placed = lowering.placed(inputs, [y.source for y in results], [inputs[i] for i in spare])
        new = [y for y in results if placed.outside[y.source] is y.source]
        given = [*inputs, *(y.source for y in new)]
        places = {x: i for i, x in enumerate(given)}
        positions = [places[placed.outside[y.source]] for y in results]
        form, written = form_of(made), [i for i in positions if i < len(inputs)]
        return _Variant(
            self._target.built(placed, given),
            self._memory.allocator([*map(typed, new)]),
            picker(written) if written else None,
            None if len(new) == len(results) else picker(positions),
            orders,
            None if type(made) is list and form == (Slot,) * len(results) else form,
        )


def _is_transposed(shape: Sequence[int], strides: Strides) -> bool:
    """Whether these are the strides of a contiguous array whose axes are in any order."""
    pairs = zip(shape, strides, dense(shape, strides), strict=False)
    return bool(strides) and all(n == 1 or have == want for n, have, want in pairs)


def _views_in(result: Any) -> Iterator[View]:
    if type(result) is View:
        yield result
    elif isinstance(result, tuple | list):
        for part in result:
            yield from _views_in(part)

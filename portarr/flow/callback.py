"""`callback`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import numpy as np

from portarr.dispatch import autodiff
from portarr.dispatch.arrays import as_array, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.device import default_place
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import Site, Type, current, opens_interpreter, site_of, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.lines import user_line
from portarr.dispatch.primitive import Primitive, Pull, bind
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, GradientError
from portarr.flow.carried import loose_numbers
from portarr.ops.operands import check_functions
from portarr.primitives import shapes
from portarr.program.runner import Arrays, runner_of
from portarr.standard.constants import real
from portarr.transfer.array import move
from portarr.tree.align import align
from portarr.tree.devices import tree_device
from portarr.tree.flat import Flat, pick
from portarr.tree.maps import fmap
from portarr.tree.path import quoted
from portarr.tree.walk import walk

T = TypeVar("T")


@overload
def callback(f: Callable[..., object], *args: Any, like: None = None) -> None: ...
@overload
def callback(f: Callable[..., object], *args: Any, like: T) -> T: ...
def callback(f: Callable[..., object], *args: Any, like: Any = None) -> Any:
    """Call `f(*args)` with real arrays, at every call of a compiled function and for each example.

    `f` returns a tree with the shapes and dtypes of `like`, whose arrays may be of any backend.
    With no `like`, it is an effect such as `print`: it is never dropped, and keeps its order.

    >>> import portarr as pa
    >>> pa.compile(lambda x: 2 * callback(np.sort, x, like=x))(np.array([3.0, 1.0]))
    array([2., 6.])
    """
    check_functions("callback", f=f)
    like = fmap(as_array, like, is_leaf=lambda x: isinstance(x, np.generic))
    given, wanted = walk([*args]), walk(like, ties=False)
    if loose_numbers(wanted) or not (like is None or wanted.leaf_slots):
        raise ArgumentError(
            "callback: like must be a tree of arrays, with a 0-d array for each number, or None "
            "for an effect"
        )
    if arrays := given.leaves:
        tree_device(given, "callback's arguments")
    innermost, beside = current.get(), [*arrays, *wanted.leaves, np.zeros(())][0]
    site = innermost.site if innermost and not arrays else site_of(beside)
    late = [slot for slot, x in enumerate(given.objects) if type(x) is Late]
    numbers, structure = [*map(Late.read, pick(given.objects, late))], given.without(late)
    made, result = [*map(type_of, wanted.leaves)], wanted.structure
    blank, line = walk(result.fill([np.broadcast_to(0, x.shape) for x in made])), user_line()

    @opens_interpreter
    def run(*values: Array) -> Arrays:
        current.set(None)
        found = f(*structure.fill([*values, *numbers]))
        return _checked(f"{line}: callback", blank, made, found) if made else []

    return result.fill([*map(real, bind(Callback(run, made), [site, *arrays]))])


def _checked(name: str, like: Flat, made: Sequence[Type], result: Any) -> list[Array]:
    """The array that the result has at each leaf of `like`."""
    arrays = []
    for path, wanted, y in zip(
        like.paths, made, align(like, result, "its result", None), strict=True
    ):
        y = np.asarray(y, wanted.dtype) if type(y) is float and wanted.dtype in INEXACT else y
        y = as_array(np.asarray(y, wanted.dtype) if type(y) in (bool, int) else real(y))
        if (found := type_of(y) if find_backend(y) else type(y).__name__) != wanted:
            raise ArgumentError(
                f"{name} returned {found} at {quoted(path)}, where like has {wanted}; cast or "
                "reshape the result, or change like"
            )
        arrays.append(y)
    return arrays


class Callback(Primitive):
    """It takes a `Site` and arrays. Its `function` gives arrays of the types `made`, anywhere."""

    raises = linearises = True
    ordered = True
    """Whether, as an effect, it must keep its place among the others."""

    def __init__(self, function: Callable[..., Arrays], made: Sequence[Type]) -> None:
        super().__init__("callback", infer=lambda *args: tuple(made), batch=self._batch)
        self.run = lambda xp, *args: self.compute(*args)
        self.function, self.made, self.line = function, made, user_line()
        self.effect = not made

    def compute(self, *args: Any) -> Any:
        site, *arrays = args
        runner, library = runner_of(site.backend), autodiff.registered.get(site.backend.name)
        if library is None:
            return tuple(runner.callback(self, site, arrays))

        def run(*given: Array) -> list[Array]:
            stop = (library.stop_gradient(x) if type_of(x).dtype in INEXACT else x for x in given)
            return [*runner.callback(self, site, [*stop])]

        sides = self.made, map(type_of, arrays)
        smooth = all(any(x.dtype in INEXACT for x in side) for side in sides)
        return tuple((smooth and library.with_rule(run, self._refuse, arrays)) or run(*arrays))

    def on(self, site: Site, arrays: Arrays) -> list[Array]:
        """The results at that site. The function gets copies, which it may keep or change."""
        place = site.place if site.place is not None else default_place(site.backend)
        given = [move(x, backend_of(x), place, type_of(x).dtype, True) for x in arrays]
        results = self.function(*given)
        return [move(y, site.backend, place, type_of(y).dtype, True) for y in results]

    def _refuse(self, *args: Any) -> Any:
        raise GradientError(
            f"{self.line}: a callback has no gradient; call it inside a @portarr.op that has a "
            f"rule, or {autodiff.ON_PURPOSE}"
        )

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        return bind(self, args), self._refuse

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        made = [Type((size, *shape), dtype) for shape, dtype in self.made]
        if not size:
            return tuple([shapes.full(site, empty, 0) for empty in made])

        def for_each_example(*batches: Array) -> Arrays:
            pairs = [*zip(mapped[1:], batches, strict=True)]
            examples = (
                [as_array(x[n, ...]) if is_mapped else x for is_mapped, x in pairs]
                for n in range(size)
            )
            rows = [self.on(site_of(example[0]), example) for example in examples]
            return [namespace(column[0]).stack(column) for column in zip(*rows, strict=True)]

        return bind(Callback(for_each_example, made), [site, *arrays])

"""`scan`, `while_loop` and `cond`."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.arrays import as_array, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import Site, current, site_of, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError, TreeError
from portarr.flow import nodes
from portarr.flow.carried import (
    Carry,
    as_typed,
    common_type,
    differing,
    is_number,
    loose_numbers,
    with_arrays,
)
from portarr.ops.operands import check_functions
from portarr.primitives import shapes
from portarr.program.capture import captured
from portarr.program.runner import Arrays
from portarr.standard.backend import stand_ins_of
from portarr.standard.constants import is_constant
from portarr.standard.elementwise import truth
from portarr.standard.operands import as_operand, from_python, kind_of, kind_of_number
from portarr.tree.flat import Flat, pick, replaced_at
from portarr.tree.maps import fmap
from portarr.tree.path import quoted
from portarr.tree.walk import walk


def _unreadable() -> Site | None:
    """Where the arrays are, if this is inside `compile` or `vmap`, which hide their values."""
    innermost = current.get()
    return None if innermost is None or innermost.lenient else innermost.site


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 0:
        raise ArgumentError(f"{name} must be an int of at least 0, not {value!r}")
    return operator.index(value)


def _predicate(what: str, value: Any, site: Site | None = None) -> Any:
    """`value` as a bool, or as a 0-d boolean array if a `site` is given."""
    if not (is_number(value) or (find_backend(value) and np.prod(value.shape) == 1)):
        found = f"shape {tuple(value.shape)}" if find_backend(value) else type(value).__name__
        raise ArgumentTypeError(
            f"{what} must be one truth value, not {found}; use xp.any or xp.all"
        )
    if site is None:
        is_truth = find_backend(value) and type_of(value).dtype == "bool"
        return bool(value if is_truth else value != 0)  # which also takes it off the tape
    return shapes.reshape(truth(as_typed(site, value)), ())


def _pair(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentTypeError(f"scan: f must return (carry, y), not a {type(result).__name__}")
    return result[0], result[1]


def _length(given: Flat, length: int | None) -> int:
    found = {} if length is None else {_count("scan: length", length): "length"}
    for path, x in zip(given.paths, given.leaves, strict=True):
        if not x.ndim:
            raise ArgumentError(f"scan: xs at {quoted(path)} has no axis to scan along")
        found.setdefault(x.shape[0], f"xs at {quoted(path)}")
    if len(found) != 1:
        sizes = " and ".join(f"{size} for {where}" for size, where in found.items())
        raise ArgumentError(
            f"scan needs one length, from xs or from length=; got {sizes or 'none'}"
        )
    return next(iter(found))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Call `carry, y = f(carry, x)` for each slice `x` of `xs`; return `carry` and stacked `y`s.

    All are trees. Inside `compile` the body is captured once, whatever the length.

    >>> scan(lambda total, x: (total + x, total), 0.0, np.array([1.0, 2.0, 3.0]))[1]
    array([0., 1., 3.])
    """
    check_functions("scan", f=f)
    given = walk(xs)
    steps, site, leaves = _length(given, length), _unreadable(), given.leaves
    if site is None and steps:
        rows = []
        for i in reversed(range(steps)) if reverse else range(steps):
            carry, y = _pair(f(carry, given.structure.fill([as_array(x[i, ...]) for x in leaves])))
            rows.append(y)
        return carry, _stacked(rows[::-1] if reverse else rows, (leaves, carry))
    here = site or _site_among((leaves, carry))
    carried = Carry("scan", here, carry)
    made: list[Any] = []

    def step(arrays: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
        new, y = _pair(f(carried.tree(arrays), given.structure.fill(x)))
        flat = walk(y)
        numbers = loose_numbers(flat)
        made[:] = [flat.without(numbers)]
        ys = [*flat.leaves, *(as_typed(here, z) for z in pick(flat.objects, numbers))]
        return carried.arrays(new), ys

    last, ys = carried.settled(
        lambda: nodes.scanned(here, step, carried.start(), leaves, steps, bool(reverse))
    )
    return carried.tree(last), made[0].fill(ys)


def _site_among(tree: Any) -> Site:
    return site_of(next(iter(walk(tree).leaves), np.zeros(())))


def _as_row(number: Any, like: Array) -> Array:
    """A number that one step gave, as an array like those of other steps."""
    shape, dtype = type_of(like)
    if not is_number(number) or kind_of_number(as_operand(number)) > kind_of(dtype):
        raise ArgumentTypeError(
            f"scan: f gave {number!r} at one step and an array of {dtype} at another, which cannot "
            "hold it; give y one dtype at every step"
        )
    return backend_of(like).full(like, shape, dtype, number)


def _stacked(rows: list[Any], others: Any) -> Any:
    """The steps' `y`s as one tree. Plain numbers are stacked beside the arrays of `others`."""
    if all(y is None for y in rows):
        return None
    flats = [walk(y, ties=False) for y in rows]
    slots = [*flats[0].leaf_slots, *loose_numbers(flats[0])]
    outlines = [[(slot, kind, keys) for slot, kind, _, keys, _ in flat.nodes] for flat in flats]
    if outlines.count(outlines[0]) != len(outlines):
        raise TreeError("scan: f must return a y of the same structure at every step")
    # All columns stay alive, or a later one could get the ids of an earlier one's new arrays.
    columns = {slot: [as_array(flat.objects[slot]) for flat in flats] for slot in slots}
    stacks: dict[tuple[int, ...], Array] = {}

    def stack(column: list[Any]) -> Array:
        like, tie = next(filter(find_backend, column), None), (*map(id, column),)
        if like is None:
            return from_python(_site_among(others), column, traced=False)
        if tie not in stacks:
            arrays = [x if find_backend(x) else _as_row(x, like) for x in column]
            stacks[tie] = namespace(*arrays).stack(arrays)
        return stacks[tie]

    return with_arrays(flats[0], {slot: stack(column) for slot, column in columns.items()})


def while_loop(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    carry: Any,
    *,
    max_steps: int | None = None,
) -> Any:
    """Call `carry = body(carry)` while `cond(carry)` holds, at most `max_steps` times.

    `carry` is any tree. Inside `compile`, a gradient through the loop needs `max_steps`.

    >>> while_loop(lambda x: x.sum() < 10, lambda x: 2 * x, np.ones(2))
    array([8., 8.])
    """
    check_functions("while_loop", cond=cond, body=body)
    what = "while_loop: the result of cond"
    bound = None if max_steps is None else _count("while_loop: max_steps", max_steps)
    if (site := _unreadable()) is None:
        for _ in itertools.count() if bound is None else range(bound):
            if not _predicate(what, cond(carry)):
                break
            carry = body(carry)
        return carry
    carried = Carry("while_loop", site, carry)

    def loop() -> Arrays:
        return nodes.looped(
            site,
            lambda arrays: _predicate(what, cond(carried.tree(arrays)), site),
            lambda arrays: carried.arrays(body(carried.tree(arrays))),
            carried.start(),
            bound,
        )

    return carried.tree(carried.settled(loop))


def cond(
    pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` if `pred` holds, and else `if_false(*operands)`. Only one is run.

    Inside `compile` both are captured, and must return trees of the same shapes and dtypes.

    >>> cond(np.array(2) > 1, lambda x: x + 1, lambda x: x - 1, np.zeros(2))
    array([1., 1.])
    """
    check_functions("cond", if_true=if_true, if_false=if_false)
    site = _unreadable()
    if site is None or (is_constant(pred) and type(pred) is not Late):
        return (if_true if _predicate("cond: pred", pred) else if_false)(*operands)
    chosen, what = _predicate("cond: pred", pred, site), "the two results of cond"
    (first, of_first), (second, of_second) = (
        _branch(f, operands, site) for f in (if_true, if_false)
    )
    slots = sorted({*differing(what, first, second), *loose_numbers(first)})
    types = [
        common_type(what, first.path(s), site, first.objects[s], second.objects[s]) for s in slots
    ]

    def typed(run: Callable[[], list[Any]]) -> Callable[[], Arrays]:
        return lambda: [*map(as_typed, itertools.repeat(site), pick(run(), slots), types)]

    results = nodes.branched(site, chosen, typed(of_first), typed(of_second))
    found = dict(zip(slots, results, strict=True))
    tied: dict[tuple[int, int], Array] = {}
    for slot in set(first.leaf_slots) & set(second.leaf_slots):
        origins = id(first.objects[slot]), id(second.objects[slot])
        found[slot] = tied.setdefault(origins, found[slot])
    return with_arrays(first, found)


def _branch(
    f: Callable[..., Any], operands: Any, site: Site
) -> tuple[Flat, Callable[[], list[Any]]]:
    """What a branch returns, and a function that computes the values of those slots again."""
    flats: list[Flat] = []

    def arrays() -> Arrays:
        lift = stand_ins_of(site.backend).lift
        flats.append(walk(f(*fmap(lambda x: lift(x).twin().borrowed(), operands)), ties=False))
        return flats[0].leaves

    program, closed = captured(arrays, site, [])
    flat = flats[0]
    return flat, lambda: replaced_at(flat.objects, flat.leaf_slots, program(*closed))

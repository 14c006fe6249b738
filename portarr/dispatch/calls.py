"""An operation's call as a flat list of arguments, and its gradient rule's answer for each."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from portarr.dispatch.arrays import as_array, astype, holds_arrays, namespace, scope_of
from portarr.dispatch.autodiff import ON_PURPOSE, Autodiff, Rule
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, INEXACT
from portarr.dispatch.escapes import is_differentiating, refusing_gradient
from portarr.dispatch.interpreter import Traced, Type, arrays_in, each_array, refilled, type_of
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import GradientError

_SEQUENCES = frozenset({list, tuple})


@dataclass(frozen=True)
class Outline:
    """The last item of a tuple that stands for a tree. The other items are the tree's arrays."""

    structure: Any
    order: tuple[int, ...]
    """For each array, its position among the structure's leaves."""
    paths: tuple[str, ...]
    """For each array, its path."""


def is_flat(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether each array of a call is a positional argument of its own."""
    if kwargs:
        return False
    return _SEQUENCES.isdisjoint(map(type, args)) or not any(map(holds_arrays, args))


class Layout(NamedTuple):
    """How a flat list of values makes a call's arguments."""

    forms: tuple[Any, ...]
    """For each argument: None for one value, or a sequence's class and then its items' forms."""
    keywords: tuple[str, ...] = ()
    """The names of the last few arguments, which are passed by keyword."""

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple["Layout", list[Any]]:
        """The layout of a call in which all that can be positional is, and its values."""
        if kwargs:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        values: list[Any] = []
        return cls(tuple([_form(x, values) for x in (*args, *kwargs.values())]), (*kwargs,)), values

    def call(self, function: Callable[..., Any], values: Sequence[Any], *first: Any) -> Any:
        """`function(*first, *args, **kwargs)`."""
        if not (self.keywords or any(self.forms)):
            return function(*first, *values)
        source = iter(values)
        args = [_built(form, source) for form in self.forms]
        count = len(args) - len(self.keywords)
        keywords = dict(zip(self.keywords, args[count:], strict=True))
        return function(*first, *args[:count], **keywords)


def _form(x: Any, values: list[Any]) -> Any:
    if holds_arrays(x):
        return type(x), *[_form(item, values) for item in x]
    values.append(x)
    return None


def _built(form: Any, values: Iterator[Any]) -> Any:
    return next(values) if form is None else form[0]([_built(item, values) for item in form[1:]])


@functools.cache
def _paths(forms: tuple[Any, ...]) -> list[tuple[int, ...]]:
    """For each value, its argument's position and then its place in that."""
    below = [[()] if form is None else _paths(form[1:]) for form in forms]
    return [(i, *rest) for i, paths in enumerate(below) for rest in paths]


def lifted(values: Sequence[Any]) -> Sequence[Any]:
    """`values`, in which all arrays are stand-ins if one is: then they share one namespace."""
    for x in values:
        for y in x if isinstance(x, tuple | list) else (x,):
            if isinstance(y, Traced):
                stand_ins: Any = backend_of(y)
                return [
                    v if v is None or isinstance(v, Traced) else each_array(stand_ins.lift, v)
                    for v in values
                ]
    return values


def fitted(part: Array, wanted: Type) -> Array:
    """A gradient summed over the axes along which its array was broadcast, in that one's dtype."""
    part = as_array(part)
    shape, dtype = found = type_of(part)
    if found == wanted:
        return part
    xp = namespace(part)
    if dtype in COMPLEX and wanted.dtype not in COMPLEX:
        part = xp.real(part)
    if shape != wanted.shape:
        extra = len(shape) - len(wanted.shape)
        stretched = (extra + i for i, n in enumerate(wanted.shape) if n != shape[extra + i])
        part = xp.reshape(xp.sum(part, axis=(*range(extra), *stretched)), wanted.shape)
    return astype(as_array(part), wanted.dtype)


def ruled(
    op: Any,
    layout: Layout,
    dy: Any,
    y: Any,
    values: Sequence[Any],
    wanted: Sequence[int],
    missing: Callable[[int], Array] | None = None,
) -> Iterator[Array]:
    """The gradient that the operation's rule gives for each of the `wanted` values."""
    dy, y, *values = lifted([dy, y, *values])
    entries = layout.call(op.gradient_rule, values, dy, y)
    if not isinstance(entries, tuple | list):
        raise GradientError(
            f"the gradient rule of {op.name} returned a {type(entries).__name__}; it must return "
            "a tuple with an entry for each argument"
        )
    entries, paths = list(entries), _paths(layout.forms)
    for i in wanted:
        position, *inside = paths[i]
        given = position < min(len(entries), len(layout.forms) - len(layout.keywords))
        if given and callable(entries[position]):
            entries[position] = entries[position]()
        entry = entries[position] if given else None
        for place in inside:
            if isinstance(entry, tuple | list) and place < len(entry):
                entry = entry[place]() if callable(entry[place]) else entry[place]
            elif entry is not None:
                entry = [entry]  # no list: to be refused below
        entry, shape = as_array(entry), tuple(values[i].shape)
        if entry is None and missing is not None:
            yield missing(i)
        elif (isinstance(entry, Traced) or find_backend(entry)) and _broadcasts(shape, entry.shape):
            yield entry
        else:
            last = [x for x, path in zip(values, paths, strict=True) if path[0] == position][-1]
            at = last.paths[inside[0]] if type(last) is Outline else ".".join(map(str, inside))
            argument = _argument(op, layout, position) + (f" at {str(at)!r}" if at else "")
            raise _wrong(op, argument, entry, shape)


def _broadcasts(shape: tuple[int, ...], wider: Sequence[int]) -> bool:
    if shape == tuple(wider):
        return True
    pairs = zip(reversed(shape), reversed(wider), strict=False)
    return len(wider) >= len(shape) and all(n in (1, m) for n, m in pairs)


def _argument(op: Any, layout: Layout, position: int) -> str:
    keyword = position - len(layout.forms) + len(layout.keywords)
    if keyword >= 0:
        return f"keyword-only argument {layout.keywords[keyword]!r}"
    parameters = inspect.signature(op.generic).parameters.values()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return f"argument {names[position]!r}" if position < len(names) else f"argument {position}"


def _wrong(op: Any, argument: str, entry: Any, shape: tuple[int, ...]) -> GradientError:
    if entry is None:
        return GradientError(
            f"the gradient rule of {op.name} gives no gradient for its {argument}; extend the "
            f"rule, or {ON_PURPOSE}"
        )
    found = f"shape {tuple(entry.shape)}" if find_backend(entry) else f"a {type(entry).__name__}"
    return GradientError(
        f"the gradient rule of {op.name} gave {found} for its {argument}, which needs an array of "
        f"shape {shape}"
    )


def with_rule(autodiff: Autodiff, op: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`run(*args, **kwargs)`, which the library's own autodiff differentiates by `op`'s rule."""
    layout, values = Layout.of(op.generic, args, kwargs)
    places = [i for i, x in enumerate(values) if find_backend(x)]
    arrays = [values[i] for i in places]
    for i in places:  # the library keeps the rule, and the rule must not keep what it traces
        values[i] = None
    skeleton = check_unchanged = None

    def filled(inputs: Sequence[Array]) -> list[Any]:
        given = dict(zip(places, inputs, strict=True))
        return [given.get(i, x) for i, x in enumerate(values)]

    def forward(*inputs: Array) -> list[Array]:
        nonlocal skeleton
        outputs, skeleton = arrays_in(layout.call(run, filled(inputs)))
        return outputs

    def rule(dys: list[Array], ys: list[Array], inputs: list[Array], wanted: list[int]) -> Any:
        def by_the_route(i: int) -> Array:
            at = places.index(i)
            pull = autodiff.vjp(
                lambda x: forward(*inputs[:at], *x, *inputs[at + 1 :]), [inputs[at]]
            )
            return pull[1](dys)[0]

        if check_unchanged:
            check_unchanged()
        dy, y = (refilled(skeleton, iter(parts)) for parts in (dys, ys))
        found = ruled(op, layout, dy, y, filled(inputs), [places[i] for i in wanted], by_the_route)
        with scope_of(inputs[0]):
            return [fitted(g, type_of(inputs[i])) for g, i in zip(found, wanted, strict=True)]

    if not any(type_of(x).dtype in INEXACT for x in arrays):
        outputs = None
    elif getattr(op, "ours", False) and op.elementwise:
        outputs = autodiff.with_linear_rule(forward, rule, arrays)
    elif getattr(op, "ours", True):
        outputs = autodiff.with_rule(forward, rule, arrays)
    else:
        outputs = _with_users_rule(autodiff, op.name, forward, rule, arrays)
        check_unchanged = op.watch_settings([*args, *kwargs.values()])
    return run(*args, **kwargs) if outputs is None else refilled(skeleton, iter(outputs))


def _with_users_rule(
    autodiff: Autodiff, name: str, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]
) -> Any:
    """`autodiff.with_rule`, which drops neither the rule nor a closed-over array's gradient."""
    backend, count = backend_of(arrays[0]), len(arrays)
    if type(autodiff).with_rule is Autodiff.with_rule:
        if is_differentiating(backend):
            raise GradientError(
                f"{name} has a gradient rule, which the autodiff of {backend.name} cannot take; "
                f"implement with_rule in {type(autodiff).__name__}, or differentiate inside "
                "portarr.compile"
            )
        return None
    if autodiff.sees_closures:
        return autodiff.with_rule(f, rule, arrays)
    # With its arguments constant, the library follows only what else the operation used.
    # Integers too: one that is an input of a larger node may be followed as a part of that.
    ys = f(*map(autodiff.stop_gradient, arrays))
    message = (
        f"{name} used an array that is being differentiated and was not its argument, so its rule "
        f"gives that no gradient; pass the array as an argument, or {ON_PURPOSE}"
    )
    ys, calls = refusing_gradient(autodiff, ys, message), itertools.count()

    def forward(*given: Array) -> list[Array]:
        # A library may call it again to transform it, and must then see the work itself.
        return f(*given[:count]) if next(calls) else [*given[count:]]

    def extended(dys: list[Array], made: list[Array], given: list[Array], wanted: list[int]) -> Any:
        of_arguments = [i for i in wanted if i < count]
        return [
            *rule(dys, made, given[:count], of_arguments),
            *(dys[i - count] for i in wanted[len(of_arguments) :]),
        ]

    return autodiff.with_rule(forward, extended, [*arrays, *ys]) or ys

"""`op`: a user's operation, whose arguments, result and gradients are any trees.

Interpreters see arrays only in lists and tuples. So any other tree is *packed* on its way to
them, as a tuple of its arrays and then its `Outline`, and unpacked on its way to the user's code.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np

from portarr.dispatch.arrays import as_array, holds_arrays, spread
from portarr.dispatch.calls import Outline
from portarr.dispatch.constant_result import constant_result
from portarr.dispatch.interpreter import Traced, each_array
from portarr.dispatch.late import Late
from portarr.dispatch.op import Declines, Op
from portarr.dispatch.primitive import as_arrays
from portarr.dispatch.registry import find_backend, tracing_backend
from portarr.errors import ArgumentTypeError, GradientError, TraceError, TreeError
from portarr.tree.align import align
from portarr.tree.flat import outline, pick
from portarr.tree.kinds import ATOMS
from portarr.tree.maps import fmap
from portarr.tree.walk import IsLeaf, walk

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

_NO_TREES = ATOMS | {Late, Outline, types.FunctionType}


def op(generic: Callable[P, R]) -> Op[P, R]:
    """Make a function written in array-API terms an operation, which can have faster routes and
    a gradient rule. It takes and returns any trees.

    >>> import portarr as pa
    >>> @op
    ... def square(x):
    ...     return x * x
    >>> @square.register("numpy")
    ... def numpy_square(x):
    ...     return np.square(x)
    >>> square(np.arange(3)), pa.explain(square, np.arange(3)).kind
    (array([0, 1, 4]), 'native')
    """
    if not callable(generic):
        raise ArgumentTypeError(f"op takes a function, not {type(generic).__name__}")
    return TreeOp(generic)


class TreeOp(Op[P, R]):
    """An operation whose generic body, routes and rule are kept in their forms for packed trees."""

    def __init__(self, generic: Callable[P, R]) -> None:
        super().__init__(generic)
        self.generic = self._on_packed(generic)
        self.ours = False  # even if its body is one of portarr's functions

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        values = [*args, *kwargs.values()]
        if self._is_traced_whole() and any(find_backend(x) is not None for x in values):
            return super().__call__(*args, **kwargs)
        packed = [*map(_packed, values)]
        arrays = [x for x in spread(packed) if find_backend(x)]
        if not arrays:
            packed = [_packed(fmap(as_array, x, is_leaf=_is_scalar)) for x in values]
        elif (self.gradient_rule or self.candidates) and any(isinstance(x, Traced) for x in arrays):
            packed = [_packed(_with_numbers_read(x)) for x in values]
        call: Callable[..., Any] = super().__call__
        named = dict(zip(kwargs, packed[len(args) :], strict=True))
        return _unpacked(call(*packed[: len(args)], **named))

    def _is_traced_whole(self) -> bool:
        """Whether a library's compiler follows it, and has no rule that needs to see its arrays."""
        return self.gradient_rule is None and tracing_backend() is not None

    def _on_packed(self, f: Callable[..., Any]) -> Any:
        @functools.wraps(f, updated=())
        def on_packed(*args: Any, **kwargs: Any) -> Any:
            result = _called(f, args, kwargs)
            return result if self._is_traced_whole() else _packed(result, _is_scalar)

        return on_packed

    def watch_settings(self, args: Sequence[Any]) -> Callable[[], None]:
        objects = [x for x in args if type(x) not in _NO_TREES and not find_backend(x)]
        if not objects or tracing_backend() is not None:
            return super().watch_settings(args)
        trees = [*map(_without_arrays, objects)]
        before = outline(walk(trees))

        def check_unchanged() -> None:
            if outline(walk(trees)) != before:
                raise TraceError(
                    f"an argument of {self.name} was changed after the call, and its route or its "
                    "gradient rule runs later and would see that; give each call its own copy"
                )

        return check_unchanged

    def compute(self, *args: Any) -> Any:
        call: Callable[..., Any] = super().__call__
        return as_arrays(call(*args))

    def register(
        self,
        backend: str,
        *,
        kind: Literal["native", "kernel"] = "native",
        declines: Declines | None = None,
    ) -> Callable[[F], F]:
        add = super().register(backend, kind=kind, declines=declines and self._on_packed(declines))

        def add_packed(run: F) -> F:
            add(self._on_packed(run))
            return run

        return add_packed

    def gradient(self, rule: F) -> F:
        name = self.name

        def on_packed(*args: Any, **kwargs: Any) -> Any:
            entries = _called(rule, args, kwargs)
            if not isinstance(entries, tuple | list):
                return entries  # for the caller to refuse
            return [
                functools.partial(_gradients, name, n, x, entry) if _is_packed(x) else entry
                for n, (x, entry) in enumerate(zip(args[2:], entries, strict=False))
            ]

        super().gradient(on_packed)
        return rule


def _is_scalar(x: object) -> bool:
    """Whether `x` is what NumPy gives in place of a 0-d array."""
    return isinstance(x, np.number | np.bool_)


def _is_plain(x: Any) -> bool:
    """Whether it surely needs no packing. A compiler of Python can follow this, and not a walk."""
    if type(x) in (list, tuple):
        return all(map(_is_plain, x))
    if type(x) is dict:
        return _NO_TREES.issuperset(map(type, x.values()))
    return type(x) in _NO_TREES or find_backend(x) is not None or _has_no_arrays(x)


@constant_result
def _has_no_arrays(x: object) -> bool:
    return not walk(x).leaf_slots


def _packed(tree: Any, is_leaf: IsLeaf = None) -> Any:
    if _is_plain(tree):
        return tree
    flat = walk(tree, is_leaf, ties=False)
    if not flat.leaf_slots:
        return tree
    # In the order of their paths, since a route may order a dict's keys in its own way.
    paths = flat.paths
    order = sorted(range(len(paths)), key=lambda i: repr(paths[i].keys))
    last = Outline(flat.structure, tuple(order), tuple(pick(paths, order)))
    return *as_arrays(pick(flat.leaves, order)), last


def _is_packed(x: Any) -> bool:
    return type(x) is tuple and len(x) > 1 and type(x[-1]) is Outline


def _unpacked(x: Any) -> Any:
    if not _is_packed(x):
        return x
    *arrays, last = x
    leaves = dict(zip(last.order, arrays, strict=True))
    return last.structure.fill([leaves[i] for i in range(len(leaves))])


def _without_arrays(x: Any) -> Any:
    """An argument's other contents, which may be kept for as long as a rule is."""
    if _is_packed(x):
        return x[-1].structure.fill([None] * (len(x) - 1))
    return each_array(lambda _: None, x) if holds_arrays(x) else x


def _called(f: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return f(*map(_unpacked, args), **{name: _unpacked(x) for name, x in kwargs.items()})


def _with_numbers_read(tree: Any) -> Any:
    """The tree with plain numbers for its late ones, since a route or rule outlives the capture."""
    if type(tree) in _NO_TREES or find_backend(tree):
        return tree
    flat = walk(tree, ties=False)
    late = [slot for slot, x in enumerate(flat.objects) if type(x) is Late]
    numbers = map(Late.read, pick(flat.objects, late))
    return flat.without(late).fill([*flat.leaves, *numbers]) if late else tree


def _gradients(name: str, position: int, argument: Any, entry: Any) -> list[Any]:
    """What a rule's entry has for each array of a packed argument."""
    tree = entry() if type(entry) in (types.FunctionType, functools.partial) else entry
    try:
        found = align(walk(_unpacked(argument), ties=False), tree, "the gradient", callable)
    except TreeError as error:
        raise GradientError(
            f"the gradient rule of {name} gave a tree unlike its argument {position}: {error}"
        ) from None
    return pick(found, argument[-1].order)

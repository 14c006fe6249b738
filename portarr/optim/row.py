"""A rule's step for one parameter, in array code. Every way to take a step runs or captures it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from portarr.dispatch.arrays import astype, dtype_of
from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.dtypes import FLOATING, wide_dtype, working_dtype
from portarr.dispatch.interpreter import type_of
from portarr.dispatch.registry import backend_of, find_backend
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.optim.groups import Row
from portarr.optim.rule import Rule, users_classes
from portarr.optim.state import Entry, nest, sketch, unnest
from portarr.primitives import shapes
from portarr.program.stepper import computing
from portarr.standard.operands import SCALARS, as_operand, copy, filled
from portarr.standard.rule_namespace import RuleNamespace
from portarr.tree.path import quoted


class _Pending(BaseException):
    """Carries one array's share of a sum that is not yet known."""


def stepped_row(
    entry: Entry, rule: Rule, t: Any, row: Row, totals: Sequence[Array], delta: bool
) -> list[Array] | Array:
    """The new parameter, or with `delta` its change, and then each new array of its state.

    If the rule asks for more sums over the tree than `totals`, it is this row's share of the next.
    """
    x, backend, name = row[0], backend_of(row[0]), f"{type(rule).__name__}.apply"
    dtype, known = working_dtype(dtype_of(x)), iter(totals)

    def tree_sum(term: Any) -> Array:
        for total in known:
            return astype(total, dtype)
        raise _Pending(backend.xp.sum(term) if find_backend(term) else term)

    def conformed(value: Any, shape: tuple[int, ...], dtype: str) -> Array:
        """A result of the rule as an array of that shape and dtype."""
        if type(value) in SCALARS or isinstance(value, np.generic):
            return filled(x, shape, dtype, as_operand(value))
        if find_backend(value) is not backend:
            raise ArgumentTypeError(f"{name} returned a {type(value).__name__}, not an xp array")
        if (found := type_of(value).shape) not in (shape, ()):
            raise ArgumentError(
                f"{name} returned shape {found} in place of {shape}, at {quoted(entry.path)} or a "
                "parameter like it"
            )
        return astype(value if found == shape else copy(shapes.broadcast_to(value, shape)), dtype)

    with computing(backend, x), np.errstate(all="ignore"):
        inputs = [astype(a, dtype) if dtype_of(a) in FLOATING else a for a in row]
        start = inputs[0]
        if users_classes(rule) and (backend.mutable or isinstance(backend, Wrapper)):
            inputs = [*map(copy, inputs)]  # which it may write to, as with `dx += ...`
        xp = RuleNamespace(x, dtype, tree_sum, dtype_of(x))
        try:
            result = rule.apply(xp, nest(entry.form, iter(inputs[2:])), inputs[0], inputs[1], t)
        except _Pending as pending:
            return conformed(pending.args[0], (), dtype)
        state = _state_in(entry, name, result)
        step = conformed(result[1], type_of(x).shape, dtype)
        new = [conformed(-step if delta else start - step, *type_of(x))]
        for old, value in zip(row[2:], state, strict=True):
            value = conformed(value, type_of(old).shape, wide_dtype(dtype_of(old)))
            shared = value is not old and any(value is other for other in (*row, *new))
            new.append(copy(value) if shared else value)
    return new


def _state_in(entry: Entry, name: str, result: Any) -> list[Any]:
    """The arrays of the new state in what `apply` returned."""
    if not isinstance(result, tuple) or len(result) != 2 or result[1] is None:
        raise ArgumentTypeError(f"{name} must return (new state, step)")
    state: list[Any] = []
    if (form := unnest(result[0], state)) != entry.form and sketch(form) != sketch(entry.form):
        raise ArgumentTypeError(
            f"{name} returned a state of the form {sketch(form)}, but init gave "
            f"{sketch(entry.form)}; a state keeps its form"
        )
    return state

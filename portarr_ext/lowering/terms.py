"""What a region computes, what it stores, and the loops around both."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

REDUCTIONS = frozenset({"sum", "max", "min"})
CHEAP = frozenset(
    {"add", "subtract", "multiply", "negative", "abs", "maximum", "minimum", "where", "astype"}
    | {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", "load", "position"}
    | {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
    | {"logical_not", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift"}
)


class Term(NamedTuple):
    """One value for each turn of some loops, rounded to its dtype. `args` are earlier terms.

    - `load`: an element of the operand `leaf`; so many elements further on, if it has an argument;
    - `position`: the offset that a load of that operand would have;
    - `number`: the nest's `numbers[leaf]`; `integer`: `leaf` itself;
    - `astype`, and the standard's elementwise functions. If `leaf` is true, a `multiply` may be
      added to something with no rounding of its own, and an `exp` may be 0 in place of subnormal;
    - `REDUCTIONS`, over all the reduced loops.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    leaf: Any = None

    @property
    def cost(self) -> int:
        """Roughly how many instructions it takes."""
        if self.op in ("number", "integer"):
            return 0
        return 1 if self.op in CHEAP or self.op in REDUCTIONS else 6 if self.op == "divide" else 16


def depths(terms: Sequence[Term]) -> list[int]:
    """How many passes must have ended before each term is known."""
    found: list[int] = []
    for term in terms:
        found.append(max((found[i] for i in term.args), default=0) + (term.op in REDUCTIONS))
    return found


def varying(terms: Sequence[Term], moving: Sequence[bool], reductions: bool = False) -> list[bool]:
    """Whether each term changes along some loops, given whether operands and reductions do."""
    found: list[bool] = []
    for op, _, args, leaf in terms:
        moves = op in ("load", "position") and moving[leaf]
        found.append(reductions if op in REDUCTIONS else moves or any(found[i] for i in args))
    return found


def needed(
    terms: Sequence[Term], roots: Iterable[int], wanted: Callable[[int], bool] = lambda i: True
) -> list[int]:
    """The roots and the terms that they read, in order. The search stops at an unwanted term."""
    found, waiting = set(), list(roots)
    while waiting:
        if (i := waiting.pop()) not in found and wanted(i):
            found.add(i)
            waiting += terms[i].args
    return sorted(found)


class Store(NamedTuple):
    term: int
    at: int | None = None
    """A term that says how many elements further on. Such stores happen in their loops' order."""
    combine: str | None = None
    """The elementwise function of the old value and the new, if the old one counts."""

    @property
    def terms(self) -> tuple[int, ...]:
        return (self.term,) if self.at is None else (self.term, self.at)


Role: TypeAlias = Literal["free", "reduced", "ordered"]
"""The turns of a free loop are independent, and any thread may take any. Reductions combine those
of the reduced loops. Those of an ordered loop may store to one place, so one thread takes them all,
in order."""


class Extent(NamedTuple):
    """One loop of a nest."""

    size: int
    role: Role = "free"

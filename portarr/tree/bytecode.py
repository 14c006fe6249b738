"""The variables and attributes that a function's code reads, found from its bytecode."""

import dis
import functools
import types
from typing import NamedTuple

_NOTING = {"append", "extend", "add"}
_AUGMENTING = ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_ATTR", "COPY", "SWAP", "BINARY_", "EXTENDED_")


class Names(NamedTuple):
    """What a function's code reads, and the code of the functions inside it."""

    globals: frozenset[str]
    cells: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(1024)
def names_read(code: types.CodeType) -> Names:
    """The names that `code` reads. A variable that it only adds to, as to a log, is left out."""
    steps = list(dis.get_instructions(code))

    def loaded_by(*kinds: str) -> frozenset[str]:
        loads = (i for i, step in enumerate(steps) if step.opname in kinds)
        return frozenset(steps[i].argval for i in loads if not _only_notes(steps, i))

    own = Names(
        loaded_by("LOAD_GLOBAL", "LOAD_NAME"),
        loaded_by("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"),
        frozenset(step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD")))
        | {text for text in code.co_consts if type(text) is str},  # as for `getattr`
    )
    inner = [names_read(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    return Names(*(frozenset().union(*parts) for parts in zip(own, *inner, strict=True)))


def _only_notes(steps: list[dis.Instruction], i: int) -> bool:
    """Whether a variable is loaded only to be added to, as in `log.append(x)` or `calls += 1`."""
    if steps[i + 1].opname in ("LOAD_ATTR", "LOAD_METHOD") and steps[i + 1].argval in _NOTING:
        return _is_a_statement(steps, i)
    adds = False
    for step in steps[i + 1 : i + 16]:
        if not step.opname.startswith(_AUGMENTING):
            own = step.argval == steps[i].argval or step.opname in ("STORE_SUBSCR", "STORE_ATTR")
            return adds and own and step.opname.startswith("STORE_")
        adds = adds or step.argrepr == "+="
    return False


def _is_a_statement(steps: list[dis.Instruction], i: int) -> bool:
    """Whether the call that starts here has its result thrown away."""
    start = steps[i].positions
    for step, after in zip(steps[i:], steps[i + 1 :], strict=False):
        at = step.positions
        if step.opname == "CALL" and at and start and at.col_offset == start.col_offset:
            return after.opname == "POP_TOP"
    return False

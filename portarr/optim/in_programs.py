"""What `update` does to its trees inside a compiled function."""

from typing import Any

from portarr.dispatch.backend import Wrapper
from portarr.dispatch.interpreter import Traced
from portarr.dispatch.lines import user_line
from portarr.dispatch.registry import backend_of
from portarr.errors import TraceError
from portarr.optim.state import State
from portarr.program.capture import whole_capture
from portarr.tree.walk import walk


def lifted(trees: tuple[State, Any, Any], inplace: bool) -> Any:
    """A step's state, parameters and gradients, all of stand-ins if any array is one."""
    flat = walk(trees, brief=True)
    stand_ins = next((backend_of(x) for x in flat.leaves if isinstance(x, Traced)), None)
    if not isinstance(stand_ins, Wrapper) or all(isinstance(x, Traced) for x in flat.leaves):
        return trees
    if inplace and not all(isinstance(x, Traced) for x in walk(trees[:2], brief=True).leaves):
        raise TraceError(
            f"{user_line()}: update(inplace=True) inside compile would leave a state or parameters "
            "from outside as they are; pass them as arguments of the compiled function"
        )
    own = stand_ins.inner
    return flat.replace([stand_ins.lift(x) if backend_of(x) is own else x for x in flat.leaves])


def donated(old: tuple[State, Any], new: tuple[State, Any]) -> tuple[State, Any]:
    """`new`, which the program may write over `old`. That then has the new values too."""
    capture, before, after = whole_capture(), walk(old, brief=True), walk(new, brief=True)
    if capture is None or before.leaf_slots != after.leaf_slots:
        return new
    leaves = [*map(capture.donate, before.leaves, after.leaves)]
    if type(old[0]._steps) is tuple:
        old[0]._steps = new[0]._steps
    return after.replace(leaves)

"""What a function reads besides its arguments, and whether its compiled caller changes any of it.

Dynamo puts off the caller's changes until the graph has run, so a step of it would miss them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from portarr.dispatch.op import Op
from portarr.flow.nodes import pulled
from portarr.guards.reads import Reads
from portarr.guards.watch import Surroundings
from portarr.plugin import Array, Arrays, Callback, Program
from portarr.program.capture import captured_apart
from portarr.tree.overlap import overlaps
from portarr_ext.torch import private


def has_callback(program: Program) -> bool:
    return any(isinstance(node.primitive, Callback) for node in program.everywhere())


def reads_of_rules(program: Program, wanted: Sequence[int]) -> list[Reads] | None:
    """What the user's rules read, for these inputs' gradients. None if only a run would show."""
    operations = (x.primitive for x in program.everywhere() if isinstance(x.primitive, Op))
    if not wanted or all(op.ours for op in operations):
        return []
    count, surroundings = len(program.inputs), Surroundings(())
    types = [x.type for x in (*program.inputs, *program.outputs)]

    def gradient(*given: Array) -> Arrays:
        return pulled(program, given[:count], wanted, [*given[count:]])

    try:
        with private.unwatched():
            back, _ = surroundings.watch(lambda: captured_apart(gradient, program.site, types))
    except Exception:  # a rule that needs real tensors
        return None
    return None if has_callback(back) else [surroundings.reads]


def meets(reads: Reads, changes: private.Changes) -> bool:
    """Whether any of those changes is to something that was read."""
    for place in reads.places:
        holder: Any = place[0] if type(place) is tuple else place
        if holder in changes.parts:
            parts = changes.parts[holder]
            if parts is None or type(place) is not tuple or not {*parts}.isdisjoint(place[1:]):
                return True
    written = [x for get in changes.tensors if (x := get()) is not None]
    pairs = overlaps([*written, *reads.arrays]) if written else ()
    return any(i < len(written) <= j for i, j in pairs)


def awaits_a_write(array: Array, in_graph: Array) -> bool:
    """Whether a running graph has other values for an outer array than its memory has yet.

    Only this shows a write of which torch keeps no count, as by `batch_norm` or through `.data`.
    """
    stored = torch.as_tensor(array)
    if stored.data_ptr() == in_graph.data_ptr():
        return False
    return not torch.allclose(stored, in_graph, rtol=0, atol=0, equal_nan=True)


def writable_arrays(reads: Sequence[Reads]) -> list[Array]:
    """The arrays that were read, and that a graph could write to."""
    return [x for each in reads for x in each.arrays if _is_writable(x)]


def _is_writable(x: Array) -> bool:
    if type(x) is np.ndarray:
        return x.flags.writeable and x.flags.c_contiguous and x.dtype.isbuiltin == 1
    return isinstance(x, torch.Tensor)

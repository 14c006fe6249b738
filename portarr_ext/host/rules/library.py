"""What the list of kernels leaves to Python: calls of the library, and raising errors."""

import functools
from collections.abc import Callable, Sequence

from portarr.dispatch.arrays import from_host
from portarr.dispatch.lines import Line
from portarr.ops.lookup import in_range
from portarr.plugin import HALF, PRIMITIVES, Array, Host, Primitive
from portarr.program.library_call import LibraryCall
from portarr_ext.host.kernels import control
from portarr_ext.host.runtime.frames import Call
from portarr_ext.host.runtime.pauses import Pause
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.steps import Step
from portarr_ext.lowering.views import Buffer, View

DIRECT: dict[str, Callable[..., tuple[list[View], View] | None]] = {}
"""For a backend, what lowers some of its nodes to calls of its own C functions.

It takes the lowering, a node and its operands, and gives the results and whether the call failed,
in which case Python repeats it. For any other node it gives None.
"""


class _Certain(Pause):
    """A pause that is never dropped, since its function may have an effect."""

    def kept(self, live: set[Buffer]) -> Step:
        return self


def as_array(lowering: Lowering, x: View) -> View:
    """`x` in memory as NumPy could have it."""
    x = lowering.plain(x)
    return lowering.tidy(x) if x.source.dtype in HALF - {x.dtype} else x


@HOST.rules.add("library_call")
def _library_call(lowering: Lowering, call: LibraryCall, *operands: View) -> Sequence[View]:
    (backend, place), count = call.inside.site, len(operands)

    def function(like: Array, *arrays: Host) -> None:
        given = [x.copy() for x in arrays[:count]] if call.keeps else arrays[:count]
        results = call.function(*[from_host(x, backend, place) for x in given])
        for target, y in zip(arrays[count:], results, strict=True):
            target[...] = backend.to_host(y)

    reads = [as_array(lowering, x) for x in operands]
    direct, nodes = DIRECT.get(backend.name), call.inside.nodes
    if direct and len(nodes) == 1 and (found := direct(lowering, nodes[0], *reads)):
        pause_if_any(lowering, found[1], None, function, reads, found[0])
        return tuple(found[0])
    writes = [View.new(y.type.dtype, y.type.shape) for y in call.inside.outputs]
    lowering.add(_Certain(reads, writes, Call(control.pause, None), function, [*reads, *writes]))
    return tuple(writes)


def pause_if_any(
    lowering: Lowering,
    flags: View,
    name: str | None,
    function: Callable[..., object],
    reads: Sequence[View],
    writes: Sequence[View] = (),
) -> None:
    """Add a `Pause` for when any flag is true. An error gets a note with any `name`."""
    flags, shown = lowering.packed(flags), [*reads, *writes]
    call = Call(control.pause_if_any, (flags, flags.size), cycles=10 + flags.size)
    noting = functools.partial(_noting, name, lowering.line, function) if name else function
    lowering.add(Pause([flags, *shown], writes, call, noting, shown))


def _noting(name: str, line: Line, function: Callable[..., object], *args: Array) -> None:
    try:
        function(*args)
    except Exception as error:
        error.add_note(f"in the compiled {name} from {line}")
        raise


def _check(lowering: Lowering, wrong: View, check: Primitive, x: View, *options: object) -> View:
    """`x`, once the primitive that checks it has had its chance to raise for what is `wrong`."""

    def function(like: Array, values: Host) -> None:
        check(values, *options)

    found = lowering.reduce("max", wrong, range(len(wrong.axes)))
    pause_if_any(lowering, found, check.name, function, [as_array(lowering, x)])
    return x


@HOST.rules.add("in_range")
def _in_range(lowering: Lowering, ids: View, allowed: range, what: str) -> View:
    wide = lowering.astype(ids := lowering.stored(ids), "int64")
    below = lowering.each("less", wide, allowed.start, gives="bool")
    beyond = lowering.each("greater_equal", wide, allowed.stop, gives="bool")
    return _check(
        lowering, lowering.each("logical_or", below, beyond), in_range, ids, allowed, what
    )


@HOST.rules.add("refuse")
def _refuse(lowering: Lowering, failed: View, message: str) -> View:
    return _check(
        lowering, failed := lowering.stored(failed), PRIMITIVES["refuse"], failed, message
    )

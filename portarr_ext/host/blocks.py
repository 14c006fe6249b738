"""A repeated block: lowered once, on buffers whose addresses are set before each repeat."""

from collections.abc import Sequence
from dataclasses import dataclass

from portarr.dispatch.cache import cached_property
from portarr.tree.structure import token
from portarr_ext.host.kernels import control
from portarr_ext.host.runtime.frames import Call, Kernel, Located
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.memory import Placed
from portarr_ext.lowering.repeats import Block
from portarr_ext.lowering.steps import Copy, Step
from portarr_ext.lowering.views import Buffer, Number, View


@dataclass(eq=False)
class _Body:
    """A block's steps, for one layout of its operands."""

    placed: Placed
    inputs: Sequence[Buffer]
    made: Sequence[Buffer]
    results: Sequence[View]
    overwritten: set[Buffer]
    """The inputs on whose memory it puts other buffers, and so of which it needs copies."""
    moving: dict[Buffer, Buffer]
    """For each of `inputs` and `made`, the buffer whose address each repeat sets."""
    arena: Buffer
    """For its other buffers. All repeats have the same."""

    @cached_property
    def located(self) -> Located:
        return Located(map(_whole, self.moving.values()))


@dataclass(eq=False)
class _Repeat(Kernel):
    """The kernel that sets the addresses. Until it is `inlined`, it stands for the body too."""

    body: _Body

    def kept(self, live: set[Buffer]) -> Step:
        return self


def _varies(x: View) -> bool:
    """Whether it is in memory that may be another's in the next repeat."""
    return type(x.source) is Buffer and x.source.constant is None


def _fixed(x: View) -> object:
    """What tells apart the sources that do not vary."""
    return token(x.source.value) if type(x.source) is Number else x.source


def _whole(buffer: Buffer) -> View:
    return View(buffer, buffer.dtype, (((buffer.count, 1),),))


def _like(buffer: Buffer) -> Buffer:
    return Buffer(buffer.dtype, buffer.count)


def _moved(x: View, buffers: dict[Buffer, Buffer]) -> View:
    return View(buffers[x.source], *x[1:]) if _varies(x) else x


def _lowered(outer: Lowering, block: Block, views: Sequence[View]) -> _Body:
    lowering = Lowering(outer.target)
    twins = {x.source: _like(x.source) for x in views if _varies(x)}
    inputs, taken = [*twins.values()], {*twins.values()}
    outputs = lowering.program(block.bodies[0], [_moved(x, twins) for x in views])
    results = [
        lowering.apart(y, None, taken) if in_c_order else lowering.movable(y)
        for y, in_c_order in zip(outputs, block.in_c_order, strict=True)
    ]
    sources = dict.fromkeys(y.source for y in results if _varies(y))
    made = [source for source in sources if source not in inputs]
    placed = lowering.placed(inputs, made, spare=inputs)
    overwritten = {home for x, home in placed.outside.items() if home is not x} & {*inputs}
    arena = Buffer("uint8", placed.size)
    moving = {x: Buffer(x.dtype, 0, within=arena) for x in (*inputs, *made)}
    return _Body(placed, inputs, made, results, overwritten, moving, arena)


def repeated(lowering: Lowering, block: Block, *operands: View) -> Sequence[View]:
    views = [*map(lowering.movable, operands)]
    given = [*dict.fromkeys(x.source for x in views if _varies(x))]
    described = {x: (i, x.dtype, x.count) for i, x in enumerate(given)}
    key = tuple([(described[x.source] if _varies(x) else _fixed(x), *x[1:]) for x in views])
    if key not in block.lowered:
        block.lowered[key] = _lowered(lowering, block, views)
    body: _Body = block.lowered[key]
    actual = dict(zip(body.inputs, given, strict=True)) | {y: _like(y) for y in body.made}
    results = [_moved(y, actual) for y in body.results]
    for x in (x for x in body.inputs if x in body.overwritten):
        # The copy takes no work if nothing reads the original later.
        lowering.add(Copy([_whole(actual[x])], [_whole(copy := _like(x))]))
        actual[x] = copy
        lowering.tied += [[copy, actual[y]] for y in body.made if body.placed.outside[y] is x]
    reads, writes = ([_whole(actual[x]) for x in own] for own in (body.inputs, body.made))
    frame = control.Addresses(body.located, Located([*reads, *writes]), len(body.moving))
    call = Call(control.set_addresses, frame)
    lowering.add(_Repeat(reads, [*writes, _whole(body.arena)], call, body))
    return tuple(results)


def inlined(placed: Placed) -> Placed:
    """With the steps of its body after each repeat, and with the places of their buffers."""
    steps, offsets, outside = list[Step](), dict(placed.offsets), dict(placed.outside)
    for step in placed.steps:
        steps += [step, *step.body.placed.steps] if type(step) is _Repeat else [step]
    for body in {step.body for step in placed.steps if type(step) is _Repeat}:
        offsets |= {x: offsets[body.arena] + at for x, at in body.placed.offsets.items()}
        outside |= {x: body.moving.get(home, home) for x, home in body.placed.outside.items()}
    return placed._replace(steps=steps, offsets=offsets, outside=outside)

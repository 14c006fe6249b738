"""One call of a compiled function in a graph: what the graph expects of it, and keeping to that."""

import functools
import itertools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from portarr import TraceError, value_and_grad
from portarr.compiler.captures import Captures
from portarr.compiler.compiled import Compiled
from portarr.compiler.signature import Call
from portarr.compiler.transformed import Transformed
from portarr.compiler.trap import launch_checked
from portarr.dispatch import routes
from portarr.dispatch.escapes import is_differentiating
from portarr.guards.reads import Reads
from portarr.plugin import Array, Arrays, Subprogram
from portarr.tree.flat import pick
from portarr_ext.torch import private
from portarr_ext.torch.dynamo import outer
from portarr_ext.torch.dynamo.arguments import Arguments, weakly
from portarr_ext.torch.dynamo.sizes import Shapes, shapes_now, sizes_of_results
from portarr_ext.torch.dynamo.trees import Parts, Skeleton
from portarr_ext.torch.opaque import autocast_changes, with_fixed_shape

SITES = types.SimpleNamespace()
"""Each site by its key. Dynamo would keep to the first state that it saw of a dict."""
_count = itertools.count()


class Refused(Exception):
    """Why a call cannot be a step of a graph."""


class Result(NamedTuple):
    """All of a function's result but its tensors' sizes and values."""

    skeleton: Skeleton
    objects: list[Any]
    leaves: list[Any]
    """Each is a number, or the position of one of the program's outputs in a list of its own."""
    kinds: list[tuple[int, str]]
    """The rank and the dtype of each output."""

    def filled(self, outputs: Arrays) -> list[Any]:
        """The leaves, with these outputs among them."""
        return [outputs[x[0]] if type(x) is list else x for x in self.leaves]


class Ready(NamedTuple):
    """A call whose program is known to give what the graph expects."""

    subprogram: Subprogram
    run: Callable[[], Arrays]
    inputs: list[Array]
    order: list[int]
    """The position among those of each of the graph's tensors."""


class CallSite:
    """The graph relies only on the result's structure and types, and on what has a gradient.

    Each run is an ordinary call, with all of its guards. It raises if one of those has changed.
    """

    def __init__(
        self,
        captures: Captures,
        skeleton: Skeleton,
        objects: Sequence[Any],
        changes: private.Changes,
    ) -> None:
        self.key = f"site{next(_count)}"
        # The function may reach its own captures, and would then keep them and the site for ever.
        self.name, self._tree = captures.name, (skeleton, [*map(weakly, objects)])
        self._captures: Any = weakref.proxy(captures)
        self._changed, self.exporting = changes, torch.compiler.is_exporting()
        self.refusal: str | None = None
        self.late_refusal: str | None = None
        """A refusal that is found after dynamo has read `refusal`, which it does only once."""
        self.planned = False
        self._checked = weakref.WeakSet[Compiled]()
        setattr(SITES, self.key, self)
        weakref.finalize(captures, delattr, SITES, self.key)

    # While the graph is traced

    def plan(self, leaves: Sequence[Any]) -> None:
        """Capture the function for these fake tensors and numbers, and note what it gives."""
        self.arguments = Arguments(*self._tree, leaves)
        tensors, symbols = self.arguments.tensors(leaves), self.arguments.floats(leaves)
        _check_plain(tensors)
        self.device, self._grad_mode = tensors[0].device, torch.is_grad_enabled()
        self._learns = [n for n, x in enumerate(tensors) if x.requires_grad and self._grad_mode]
        floats = [private.value_now(x) * 1.0 for x in symbols]  # each is an object of its own

        call, order, compiled = self._captured(tensors, shapes_now(tensors), floats)
        self._cuts_off = bool(self._learns) and _is_outermost_gradient(call)
        """Whether tensors require grad, and the results are to stay out of torch's graph."""
        if self._cuts_off:
            self._learns = []
        self.wanted, self.constants = self._gradients(compiled, order)
        reads = self._checked_reads(compiled, pick(order, self.wanted))
        self.outer_arrays = outer.writable_arrays(reads)
        if autocast_changes(compiled.program, self.device.type):
            raise Refused("autocast would change its dtypes")
        _guard_floats(call, compiled, dict(zip(map(id, floats), symbols, strict=True)))
        self.result = _result_of(compiled, compiled.numbers.values)

        def shapes_for(shapes: Shapes) -> Shapes | None:
            try:
                other = self._captured(tensors, shapes, floats)[2]
                alike = _result_of(other, other.numbers.values) == self.result
            except Exception:  # the function does not take these shapes
                return None
            return _shapes(other) if alike else None

        if not self.exporting:
            self.sizes = sizes_of_results(tensors, _shapes(compiled), shapes_for)
        self.label = f"{self.key} {self.name} {self.result.kinds} {self.wanted} {self.constants}"
        """The key, and all else that torch's caches of compiled graphs must tell apart."""
        self.planned = True

    def _captured(
        self, like: Arrays, shapes: Shapes, floats: list[float]
    ) -> tuple[Call, list[int], Compiled]:
        """A capture for tensors that take no memory. No later call will use it."""
        with private.unwatched():
            blanks = self.arguments.restored(
                [
                    torch.empty((), dtype=x.dtype, device=x.device).expand(shape)
                    for x, shape in zip(like, shapes, strict=True)
                ]
            )
            call = Call(*self.arguments.filled(blanks, floats))
            return call, _positions(blanks, call.arrays), Captures(self.name).find(call)[0]

    def exported(self, leaves: Sequence[Any]) -> list[Any]:
        """The leaves of the result, by torch's own operations."""
        floats = [*map(float, self.arguments.floats(leaves))]
        tensors = [*map(with_fixed_shape, self.arguments.tensors(leaves))]
        call = Call(*self.arguments.filled(tensors, floats))
        compiled, values = Captures(self.name).find(call)
        run, inputs, *_ = compiled.launch(call.arrays, values, call.flat.objects)
        return self.result.filled(run(*inputs))

    def _checked_reads(self, compiled: Compiled, wanted: list[int]) -> list[Reads]:
        """What it and its rules read, if it is fit for a graph. `wanted` are among its inputs."""
        program, reads = compiled.program, compiled.surroundings.reads
        if compiled.writes or compiled.overwrites:
            raise Refused("it updates an argument in place")
        if program.acts:
            raise Refused("it has a callback for its effect, which a graph might drop or move")
        if self._grad_mode and any(getattr(x, "requires_grad", False) for x in reads.arrays):
            raise Refused("it closes over a tensor that requires grad; pass that as an argument")
        of_rules = outer.reads_of_rules(program, wanted)
        if any(self._changed) and (of_rules is None or outer.has_callback(program)):
            raise Refused("its callback or rule may read what the compiled caller changes")
        found = [reads, *(of_rules or ())]
        if any(outer.meets(each, self._changed) for each in found):
            raise Refused("it reads a variable or an object that the compiled caller changes")
        return found

    def _gradients(self, compiled: Compiled, order: list[int]) -> tuple[list[int], list[int]]:
        """The tensors that get a gradient, and the outputs that depend on none of them."""
        sources, learns = compiled.subprogram.sources, {order[n]: n for n in self._learns}
        wanted = [n for i, n in learns.items() if any(i in inputs for inputs in sources)]
        return wanted, [k for k, inputs in enumerate(sources) if inputs.isdisjoint(learns)]

    # While it runs

    def ready(self, tensors: Arrays, floats: list[float], sizes: list[int]) -> Ready:
        """The call for the graph's real tensors. `sizes` are those that its results must have."""
        tensors = self.arguments.restored(tensors)
        call = self.arguments.filled(tensors, floats)
        with torch.set_grad_enabled(self._grad_mode):  # which the function may ask about
            # A transformation's captures may decline, to have it follow the function itself.
            found: Any = self._captures.launch(*call) or Captures.launch(self._captures, *call)
            compiled, (run, inputs, values, _, taken) = found
            self._check(compiled, values, _positions(tensors, inputs), sizes)
            outputs = functools.partial(run, *inputs)
            if routes.watchers:
                routes.tell(taken)
                if routes.trap():  # which leaves the calls inside a subprogram alone
                    compiled, (_, inputs, *_) = launch_checked(compiled, *call)
                    outputs = functools.partial(compiled.subprogram.of, inputs)
        return Ready(compiled.subprogram, outputs, inputs, _positions(tensors, inputs))

    def _check(self, compiled: Compiled, values: Any, order: list[int], sizes: list[int]) -> None:
        try:
            if self._cuts_off and is_differentiating(compiled.site.backend):
                raise Refused("a gradient passes where none did")
            if compiled not in self._checked or compiled.late:
                self._check_as_planned(compiled, values, order)
                self._checked.add(compiled)
            if [size for shape in _shapes(compiled) for size in shape] != sizes:
                raise Refused("the shapes of its results are not those that the graph expects")
        except Refused as refusal:
            raise TraceError(
                f"{self.name} no longer does what torch.compile traced, as {refusal}; call "
                "torch.compiler.reset(), and if shapes vary, compile with dynamic=False"
            ) from None

    def _check_as_planned(self, compiled: Compiled, values: Any, order: list[int]) -> None:
        self._checked_reads(compiled, pick(order, self.wanted) if any(self._changed) else [])
        if _result_of(compiled, values) != self.result:
            raise Refused("its result has another structure, dtype or number")
        wanted, constants = self._gradients(compiled, order)
        if not ({*wanted} <= {*self.wanted} and {*constants} >= {*self.constants}):
            raise Refused("a gradient passes where none did")


def _is_outermost_gradient(call: Call) -> bool:
    """Whether it is a call of `value_and_grad` of a compiled function, inside no other."""
    f = call.flat.objects[1]
    is_gradient = isinstance(f, Transformed) and f.transformation is value_and_grad
    return is_gradient and not is_differentiating(call.site().backend)


def _check_plain(tensors: Arrays) -> None:
    if not tensors:
        raise Refused("it has no tensor among its arguments")
    if private.transforms_active() or private.may_have_tangents():
        raise Refused("it is under torch.func or the forward mode")
    for x in tensors:
        if not private.is_plain_fake(x) or x.layout != torch.strided or x.is_meta:
            raise Refused("it is given a tensor that is not plain and dense")


def _guard_floats(call: Call, compiled: Compiled, symbols: dict[int, Any]) -> None:
    """Have dynamo guard what the function asked of its floats, by asking the symbols the same."""
    pairs = zip(call.slots, call.numbers, strict=True)
    given = [symbols.get(id(call.flat.objects[slot]), number) for slot, number in pairs]
    if compiled.late or compiled.numbers.again(given) is None:
        for symbol in symbols.values():
            float(symbol)


def _result_of(compiled: Compiled, values: Sequence[Any]) -> Result:
    outputs, parts = compiled.program.outputs, Parts()
    marks = [torch.empty(0) for _ in outputs]
    skeleton = parts.split(compiled.build(marks, values))
    if parts.unknown is not None:
        raise Refused(f"it returns {parts.unknown}, which torch.compile cannot put together")
    positions = {id(mark): [n] for n, mark in enumerate(marks)}
    leaves = [positions.get(id(x), x) for x in parts.leaves]
    kinds = [(len(y.type.shape), y.type.dtype) for y in outputs]
    return Result(skeleton, parts.objects, leaves, kinds)


def _shapes(compiled: Compiled) -> Shapes:
    return [y.type.shape for y in compiled.program.outputs]


def _positions(tensors: Arrays, among: Arrays) -> list[int]:
    positions = {id(x): n for n, x in enumerate(among)}
    return [positions[id(x)] for x in tensors]

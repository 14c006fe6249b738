"""Loops and branches as primitives that hold programs.

Each takes a `Site` first, and last the arrays from outside that its programs use. Its gradient and
its batches are loops and branches again.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

from portarr.batching.batch import batched
from portarr.dispatch.arrays import as_array, astype
from portarr.dispatch.autodiff import or_zeros
from portarr.dispatch.backend import Array
from portarr.dispatch.batches import spread_over, with_rank
from portarr.dispatch.dtypes import INEXACT
from portarr.dispatch.interpreter import Site, Traced, Type, site_of, staging, type_of
from portarr.dispatch.lines import user_line
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Pull, bind
from portarr.dispatch.registry import backend_of
from portarr.errors import GradientError, TraceError
from portarr.grad.tape import TAPED
from portarr.primitives import elementwise as each
from portarr.primitives import indexing, reductions, shapes
from portarr.program.capture import captured
from portarr.program.outer import outer_values
from portarr.program.program import Nested, Node, Program, Value
from portarr.program.runner import Arrays, runner_of
from portarr.program.simplify import pruned, silenced
from portarr.program.winners import selects
from portarr.standard import elementwise, statistics
from portarr.standard.manipulation import moveaxis
from portarr.tree.flat import pick, replaced_at

_COSTLY = {
    *("exp", "expm1", "log", "log1p", "log2", "log10", "pow", "sin", "cos", "tan", "tanh"),
    *("sinh", "cosh", "sum", "prod", "solve", "cholesky", "eigh", "svd", "qr", "fft"),
    *("solve_triangular", "lu"),
}
"""The primitives whose results a scan keeps for its gradient, as it does any operation's."""


class Flow(Nested):
    """A primitive that runs programs of its own, its `bodies`, to give arrays of types `made`."""

    linearises = True

    def __init__(self, name: str, bodies: Sequence[Program], made: Sequence[Type]) -> None:
        super().__init__(name, infer=lambda *args: tuple(made), batch=self._batch)
        self.bodies, self.made = tuple(bodies), list(made)
        self.raises = any(body.raises for body in bodies)

    def compute(self, *args: Any) -> Any:
        return self.by(self.bodies, *args)

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        """The results for real arrays, with these functions in place of its programs."""
        raise NotImplementedError

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        raise NotImplementedError


def _types(arrays: Arrays) -> list[Type]:
    return [*map(type_of, arrays)]


def _inexact(arrays: Arrays) -> list[int]:
    return [i for i, x in enumerate(arrays) if type_of(x).dtype in INEXACT]


def on_the_tape(
    f: Callable[..., Arrays], inputs: Arrays, wanted: Sequence[int]
) -> tuple[Arrays, Callable[[Any], Arrays]]:
    """The results of `f`, and the way from their gradients to those of the `wanted` inputs."""
    return TAPED.vjp(lambda xs: list(f(*replaced_at(inputs, wanted, xs))), pick(inputs, wanted))


def pulled(f: Callable[..., Arrays], inputs: Arrays, wanted: Sequence[int], dys: Any) -> Arrays:
    """The gradients of the `wanted` inputs of `f`, from those of its results, which may be None."""
    return on_the_tape(f, inputs, wanted)[1](dys) if wanted else []


def recomputing(
    f: Callable[..., Arrays], inputs: Arrays, wanted: Sequence[int], dys: Sequence[Array | None]
) -> tuple[Callable[..., Arrays], Arrays]:
    """`pulled` as a function of arrays alone, which can be captured, and its arguments."""
    used, count = [i for i, dy in enumerate(dys) if dy is not None], len(inputs)

    def gradient(*given: Array) -> Arrays:
        return pulled(f, given[:count], wanted, replaced_at([None] * len(dys), used, given[count:]))

    return gradient, [*inputs, *pick(dys, used)]


def _costly(body: Program, changing: Sequence[Value]) -> list[Value]:
    """The values that differ from step to step, and take longer to compute than to read.

    A maximum or another selection is not kept, as it must equal what is computed again.
    """
    varies = set(changing)
    found: list[Value] = []
    for node in body.nodes:
        if not varies.isdisjoint(node.operands):
            varies.update(node.results)
            primitive = node.primitive
            if primitive.name in _COSTLY or (isinstance(primitive, Op) and not selects(node)):
                found += node.results
    outer = outer_values(body)
    return [x for x in found if x not in outer]


def scanned(
    site: Site,
    f: Callable[[Arrays, Arrays], tuple[Arrays, Arrays]],
    carry: Arrays,
    xs: Arrays,
    length: int,
    reverse: bool = False,
    kind: "type[Scan] | None" = None,
) -> tuple[Arrays, Arrays]:
    """`scan`, of lists of arrays, or another `kind` of it."""
    n, slices = len(carry), [Type(x.shape[1:], x.dtype) for x in _types(xs)]

    def joined(*arrays: Array) -> Arrays:
        new, ys = f(arrays[:n], arrays[n:])
        return [*new, *ys]

    body, closed = captured(joined, site, [*_types(carry), *slices])
    results = bind((kind or Scan)(body, n, len(xs), length, reverse), [site, *carry, *xs, *closed])
    return results[:n], results[n:]


class Scan(Flow):
    """A `scan`. Its program takes the carry and a slice of each of `xs`, to give `carry, y`."""

    counted = False
    """Whether the carry begins with the number of steps."""

    def __init__(
        self, body: Program, carried: int, sliced: int, length: int, reverse: bool
    ) -> None:
        made = [y.type for y in body.outputs]
        made[carried:] = [Type((length, *shape), dtype) for shape, dtype in made[carried:]]
        super().__init__("counted_scan" if self.counted else "scan", [body], made)
        self.carried, self.sliced, self.length, self.reverse = carried, sliced, length, reverse

    def parted(self, values: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The carry, `xs`, and what is closed over."""
        n, end = self.carried, self.carried + self.sliced
        return values[:n], values[n:end], values[end:]

    def rows(self, carry: Arrays) -> range:
        """The rows of `xs` that it would go through in turn, from this carry of real arrays."""
        return range(int(carry[0]) if self.counted else self.length)[:: -1 if self.reverse else 1]

    def trimmed(self, node: Node, needed: Container[Value]) -> Node:
        """Its node, without the stacked results that are not needed and what only they read."""
        n, (body,) = self.carried, self.bodies
        gives = [i for i, y in enumerate(node.results) if i < n or y in needed]
        body = pruned(dataclasses.replace(body, outputs=pick(body.outputs, gives)))
        read = body.read
        takes = [i for i, x in enumerate(body.inputs) if i < n or x in read]
        if len(gives) == len(node.results) and len(takes) == len(body.inputs):
            return node
        body = dataclasses.replace(body, inputs=pick(body.inputs, takes))
        sliced = sum(n <= i < n + self.sliced for i in takes)
        return node._replace(
            primitive=type(self)(body, n, sliced, self.length, self.reverse),
            args=(node.args[0], *pick(node.args[1:], takes)),
            results=tuple(pick(node.results, gives)),
            form=node.form[: len(gives)],
        )

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        (carry, xs, closed), n = self.parted(arrays), self.carried
        if not self.length:
            return *carry, *(shapes.full.compute(site, made, 0) for made in self.made[n:])

        def step(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            results = bodies[0](*carry, *x, *closed)
            return results[:n], results[n:]

        carry, ys = runner_of(site.backend).scan(site, step, carry, xs, self.length, self.reverse)
        return *carry, *ys

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        """Each step's carry and costly values are kept. The rest is computed again on the way back.

        What the way back does not read is pruned from the program, and so never stacked.
        """
        site, (carry, xs, closed) = args[0], self.parted(args[1:])
        n, end, (body,) = self.carried, self.carried + self.sliced, self.bodies
        costly = _costly(body, body.inputs[:end]) if staging() else []
        whole, made = dataclasses.replace(body, outputs=[*body.outputs, *costly]), len(body.outputs)

        def keeping(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            results = whole(*carry, *x, *closed)
            return results[:n], [*carry, *results[n:]]

        last, stacked = scanned(site, keeping, carry, xs, self.length, self.reverse, type(self))
        inexact, k = _inexact(carry), int(self.counted)
        of_xs = [i - 1 for i in wanted if n < i <= end]
        of_closed = [i - 1 for i in wanted if i > end]

        def pull(gs: list[Array | None]) -> Arrays:
            used = [i for i in range(n, len(gs)) if gs[i] is not None]
            again, whole_again = silenced(body), silenced(whole)

            def back(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
                sums, count, kept = carry[k:], len(inexact), end + len(used)
                known = [*sums[:count], *row[end:kept]]
                if costly:
                    capture: Any = staging()
                    for pair in zip(
                        whole_again(*row[:end], *closed)[made:], row[kept:], strict=True
                    ):
                        capture.recall(*pair)
                dys = replaced_at([None] * len(gs), inexact + used, known)
                found = pulled(again, [*row[:end], *closed], inexact + of_closed + of_xs, dys)
                totals = map(each.add, sums[count:], found[count : len(sums)])
                return [*carry[:k], *found[:count], *totals], found[len(sums) :]

            start = [*pick(gs, inexact), *[None] * len(of_closed)]
            sums = [*last[:k], *or_zeros(start, pick(args[1:], inexact + of_closed))]
            rows = [*stacked[:n], *xs, *pick(gs, used), *stacked[made:]]
            totals, dxs = scanned(site, back, sums, rows, self.length, not self.reverse, type(self))
            found = dict(zip(inexact + of_closed + of_xs, [*totals[k:], *dxs], strict=True))
            return [found[i - 1] for i in wanted]

        return (*last, *stacked[n:made]), pull

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        (carry, xs, closed), flags = self.parted(arrays), self.parted(mapped[1:])
        xs = [moveaxis(x, 0, 1) if flag else x for flag, x in zip(flags[1], xs, strict=True)]
        carry, ys = self._of_examples(site, size, mapped[1:], carry, xs, closed)
        return *carry, *(moveaxis(y, 0, 1) for y in ys)

    def _of_examples(
        self, site: Site, size: int, mapped: Sequence[bool], *given: Arrays
    ) -> tuple[Arrays, Arrays]:
        """A batch of it, in which `xs` and `ys` have the examples along their second axis."""
        (carry, xs, closed), n, k = given, self.carried, int(self.counted)
        inside = [False] * k + [True] * (n - k) + [*mapped[n:]]

        def step(carry: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            results = batched(self.bodies[0], site, size, inside, [*carry, *x, *closed])
            return [*carry[:k], *results[k:n]], results[n:]

        carry = [*carry[:k], *spread_over(size, mapped[k:n], carry[k:])]
        carry, ys = scanned(site, step, carry, xs, self.length, self.reverse, type(self))
        return [*spread_over(size, [False] * k, carry[:k]), *carry[k:]], ys


class CountedScan(Scan):
    """A scan of only the first `carry[0]` rows, of which a `while_loop`'s gradient is made.

    A step forwards may end it, by lowering that count to the number of steps taken. The later rows
    of `ys` mean nothing, and only scans of the same count read `ys`.
    """

    counted = True

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        (carry, xs, closed), n = self.parted(arrays), self.carried
        can_branch = runner_of(site.backend).can_branch(arrays)
        if self.length and not (can_branch and all(map(site.backend.concrete, arrays))):
            return self.every_step(bodies[0], can_branch, site, *arrays)
        found: list[Arrays] = []
        for i in self.rows(carry) if self.length else ():
            results = bodies[0](*carry, *(as_array(x[i, ...]) for x in xs), *closed)
            carry = results[:n]
            found.append(results[n:])
            if not self.reverse and int(carry[0]) == len(found):
                break
        found, types = found[::-1] if self.reverse else found, enumerate(self.made[n:])
        return *carry, *(_first_rows(site, made, [ys[i] for ys in found]) for i, made in types)

    def every_step(
        self, body: Callable[..., Arrays], branches: bool, site: Site, *arrays: Array
    ) -> tuple[Array, ...]:
        """The results by a scan of all rows, which skips a later one only if it `branches`."""
        (carry, xs, closed), n, runner = self.parted(arrays), self.carried, runner_of(site.backend)

        def step_or_stay(carry: Arrays, row: Arrays) -> tuple[Arrays, Arrays]:
            counts, given = each.less(row[0], carry[0]), [*carry, *row[1:], *closed]
            blanks = (Type(shape[1:], dtype) for shape, dtype in self.made[n:])
            same = [*carry, *(shapes.full.compute(site, made, 0) for made in blanks)]
            if branches:
                results = runner.cond(counts, lambda: body(*given), lambda: same)
            else:
                _check_selectable(self)
                new = body(*_only_if(counts, given))
                results = [*map(functools.partial(each.where, counts), new, same)]
            return results[:n], results[n:]

        rows = [shapes.arange.compute(site, self.length, type_of(carry[0]).dtype), *xs]
        carry, ys = runner.scan(site, step_or_stay, carry, rows, self.length, self.reverse)
        return *carry, *ys

    def _of_examples(
        self, site: Site, size: int, mapped: Sequence[bool], *given: Arrays
    ) -> tuple[Arrays, Arrays]:
        """Unless all examples have one count, it runs for the greatest, and the others stay."""
        (carry, xs, closed), n, (body,) = given, self.carried, self.bodies
        if not mapped[0] and body.outputs[0] is body.inputs[0]:
            return super()._of_examples(site, size, mapped, *given)
        inside, zero = [True] * n + [*mapped[n:]], shapes.full(site, body.inputs[0].type, 0)

        def greatest(counts: Array) -> Array:
            return reductions.max(counts, None) if size else zero

        def step(whole: Arrays, x: Arrays) -> tuple[Arrays, Arrays]:
            _, row, *carry = whole
            chosen = each.less(row, carry[0])
            results = _only_where(chosen, body, site, inside, [*carry, *x, *closed])
            new = _selected(chosen, results[:n], carry)
            count = whole[0] if self.reverse else greatest(new[0])
            return [count, each.add(row, -1 if self.reverse else 1), *new], results[n:]

        carry = spread_over(size, mapped[:n], carry)
        count = greatest(carry[0])
        whole: Arrays = [count, each.subtract(count, 1) if self.reverse else zero, *carry]
        whole, ys = scanned(site, step, whole, xs, self.length, self.reverse, CountedScan)
        return whole[2:], ys


def _first_rows(site: Site, made: Type, rows: Arrays) -> Array:
    """An array that begins with these rows. Its other memory is left alone, if it can be."""
    backend, (shape, dtype) = site.backend, made
    device = backend.native_device(site.place)
    y = backend.xp.zeros(shape, dtype=backend.dtype(dtype), device=device)
    if rows and not backend.mutable:
        return shapes.concat.compute(0, backend.xp.stack(rows), y[len(rows) :, ...])
    if rows:
        y[: len(rows), ...] = backend.xp.stack(rows)
    return y


def looped(
    site: Site,
    test: Callable[[Arrays], Array],
    body: Callable[[Arrays], Arrays],
    carry: Arrays,
    bound: int | None,
) -> Arrays:
    """`while_loop`, of a list of arrays."""
    first, in_first = captured(lambda *arrays: [test(arrays)], site, _types(carry))
    second, in_second = captured(lambda *arrays: body(arrays), site, _types(carry))
    return bind(While(first, second, bound), [site, *carry, *in_first, *in_second])


class While(Flow):
    """A `while_loop` of a test and a body. Each takes the carry, and its own closed arrays."""

    def __init__(self, test: Program, body: Program, bound: int | None) -> None:
        super().__init__("while_loop", [test, body], [y.type for y in body.outputs])
        self.bound, self.line = bound, user_line()

    def parted(self, values: Sequence[Any]) -> tuple[Any, Any, Any]:
        n, end = len(self.made), len(self.bodies[0].inputs)
        return values[:n], values[n:end], values[end:]

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        (carry, in_test, in_body), (test, body) = self.parted(arrays), bodies
        runner = runner_of(site.backend)
        if self.bound is not None and not runner.can_branch(arrays):
            _check_selectable(self)
            for _ in range(self.bound):
                carry = self.step_or_stay(carry, in_test, in_body)
            return tuple(carry)
        loop = runner.while_loop
        if self.bound is None:
            return tuple(loop(lambda c: test(*c, *in_test)[0], lambda c: body(*c, *in_body), carry))
        counted = loop(
            lambda c: each.logical_and(each.less(c[0], self.bound), test(*c[1:], *in_test)[0]),
            lambda c: [each.add(c[0], 1), *body(*c[1:], *in_body)],
            [shapes.full.compute(site, Type((), "int32"), 0), *carry],
        )
        return tuple(counted[1:])

    def step_or_stay(self, carry: Arrays, in_test: Arrays, in_body: Arrays) -> Arrays:
        """The next carry, or the same if the test fails. The body is computed either way."""
        (goes_on,) = self.bodies[0](*carry, *in_test)
        new = self.bodies[1](*_only_if(goes_on, [*carry, *in_body]))
        return [*map(functools.partial(each.where, goes_on), new, carry)]

    def _steps(self, site: Site, *arrays: Array) -> int:
        """The greatest number of steps that any example takes."""
        if staging() is not None:
            raise GradientError(
                f"{self.line}: a compiled while_loop has a gradient only if it is given max_steps; "
                "or give the loop a rule of its own, with @portarr.op"
            )
        (carry, in_test, in_body), (test, body) = self.parted(arrays), map(silenced, self.bodies)
        count = looped(
            site,
            lambda c: test(*c[1:], *in_test)[0],
            lambda c: [each.add(c[0], 1), *body(*c[1:], *in_body)],
            [shapes.full(site, Type((), "int32"), 0), *carry],
            None,
        )[0]
        while isinstance(count, Traced):  # the counts of all examples
            count = count.held
        return int(site.backend.to_host(count).max(initial=0))

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        """The gradient is that of a `CountedScan`. Without a bound, the steps are counted first."""
        site, positions = args[0], [i - 1 for i in wanted]
        if self.bound is not None:
            scan = functools.partial(self._as_scan, site, self.bound, self.bodies)
            results, pull_back = on_the_tape(scan, args[1:], positions)
            return tuple(results), pull_back

        def pull(gs: list[Array | None]) -> Arrays:
            bodies = [*map(silenced, self.bodies)]
            scan = functools.partial(self._as_scan, site, self._steps(*args), bodies)
            return pulled(scan, args[1:], positions, gs)

        return bind(self, args), pull

    def _as_scan(self, site: Site, bound: int, bodies: Sequence[Program], *arrays: Array) -> Arrays:
        (carry, in_test, in_body), (test, body) = self.parted(arrays), bodies

        def with_count(done: Array, carry: Arrays) -> Arrays:
            return [each.where(test(*carry, *in_test)[0], bound, done), done, *carry]

        def step(whole: Arrays, _: Arrays) -> tuple[Arrays, Arrays]:
            return with_count(each.add(whole[1], 1), body(*whole[2:], *in_body)), []

        first = with_count(shapes.full(site, Type((), site.integer), 0), carry)
        return scanned(site, step, first, [], bound, kind=CountedScan)[0][2:]

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        (carry, in_test, in_body), (test, body) = self.parted(arrays), self.bodies
        flags, every = self.parted(mapped[1:]), [True] * len(self.made)

        def going(c: Arrays, test: Program = test) -> Array:
            return batched(test, site, size, [*every, *flags[1]], [*c, *in_test])[0]

        def step(c: Arrays) -> Arrays:
            chosen = going(c, silenced(test))
            new = _only_where(chosen, body, site, [*every, *flags[2]], [*c, *in_body])
            return _selected(chosen, new, c)

        carry = spread_over(size, flags[0], carry)
        return tuple(
            looped(site, lambda c: reductions.any(going(c), None), step, carry, self.bound)
        )


def _selected(chosen: Array, a: Arrays, b: Arrays) -> Arrays:
    pairs = zip(a, b, strict=True)
    return [elementwise.where(with_rank(chosen, x.ndim - 1), x, y) for x, y in pairs]


def _only_if(chosen: Array, arrays: Arrays) -> Arrays:
    """The arguments of work that gives them no gradient, not even NaN, unless it is chosen.

    They are gathered, since some libraries' `where` passes NaN back to the side that it drops.
    """
    xp = backend_of(chosen).xp
    side = xp.reshape(astype(chosen, site_of(chosen).integer), (1,))
    return [
        xp.take(xp.stack([xp.zeros_like(x), x]), side, axis=0)[0, ...] if _inexact([x]) else x
        for x in arrays
    ]


def _check_selectable(flow: Flow) -> None:
    if any(body.acts for body in flow.bodies):
        raise TraceError(
            f"{user_line()}: a callback needs values, and the library's own transformation hides "
            f"those that steer the {flow.name} around it; use portarr.compile or portarr.vmap"
        )


def _only_where(
    chosen: Array, body: Program, site: Site, mapped: Sequence[bool], args: Arrays
) -> Arrays:
    """A batch of `body`, in which the examples that are not chosen raise nothing, and give no
    gradient to any argument. They repeat the work of one that is chosen, which has no NaN to hide.
    """
    size, pairs = chosen.shape[0], [*zip(mapped, args, strict=True)]
    repeats = size and (body.raises or _inexact([x for is_mapped, x in pairs if not is_mapped]))

    def guarded(is_mapped: bool, x: Array) -> Array:
        if is_mapped and repeats:
            places = shapes.arange(site, size, site.integer)
            x = indexing.take(x, each.where(chosen, places, statistics.argmax(chosen)), 0)
        if not _inexact([x]):
            return x
        counts = with_rank(chosen, x.ndim - 1) if is_mapped else reductions.any(chosen, None)
        return elementwise.where(counts, x, each.stop_gradient(x))

    return batched(body, site, size, mapped, [guarded(*pair) for pair in pairs])


def branched(
    site: Site, chosen: Array, if_true: Callable[[], Arrays], if_false: Callable[[], Arrays]
) -> Arrays:
    """`cond`, of functions that return lists of arrays."""
    (first, in_first), (second, in_second) = (captured(f, site, []) for f in (if_true, if_false))
    return bind(Cond(first, second), [site, as_array(chosen), *in_first, *in_second])


class Cond(Flow):
    """A `cond`, which takes the predicate and then the arrays of each of its two programs."""

    def __init__(self, if_true: Program, if_false: Program) -> None:
        super().__init__("cond", [if_true, if_false], [y.type for y in if_true.outputs])

    def parted(self, values: Sequence[Any]) -> tuple[Any, Any]:
        n = len(self.bodies[0].inputs)
        return values[:n], values[n:]

    def by(self, bodies: Sequence[Any], site: Site, *arrays: Array) -> tuple[Array, ...]:
        runner, chosen, (first, second) = (
            runner_of(site.backend),
            arrays[0],
            self.parted(arrays[1:]),
        )
        if runner.can_branch([chosen]):
            return tuple(runner.cond(chosen, lambda: bodies[0](*first), lambda: bodies[1](*second)))
        _check_selectable(self)
        first, second = _only_if(chosen, first), _only_if(each.logical_not(chosen), second)
        both = self.bodies[0](*first), self.bodies[1](*second)
        return tuple(map(functools.partial(each.where, chosen), *both))

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        def pull(gs: list[Array | None]) -> Arrays:
            def of_branch(n: int) -> Arrays:
                def branch(*arrays: Array) -> Arrays:
                    return silenced(self.bodies[n])(*self.parted(arrays)[n])

                return pulled(branch, args[2:], [i - 2 for i in wanted], gs)

            return branched(args[0], args[1], lambda: of_branch(0), lambda: of_branch(1))

        return bind(self, args), pull

    def _batch(self, size: int, mapped: Sequence[bool], site: Site, *arrays: Array) -> Any:
        chosen, inputs, flags = arrays[0], self.parted(arrays[1:]), self.parted(mapped[2:])
        if not mapped[1]:
            branches = zip(self.bodies, flags, inputs, strict=True)
            first, second = (functools.partial(batched, f, site, size, *on) for f, *on in branches)
            return tuple(branched(site, chosen, first, second))

        def nothing() -> Arrays:
            return [shapes.full(site, Type((size, *shape), dtype), 0) for shape, dtype in self.made]

        def of_branch(n: int, chosen: Array) -> Arrays:
            run = functools.partial(_only_where, chosen, self.bodies[n], site, flags[n], inputs[n])
            if not self.bodies[n].raises:
                return run()
            return branched(site, reductions.any(chosen, None), run, nothing)

        both = of_branch(0, chosen), of_branch(1, each.logical_not(chosen))
        return tuple(_selected(chosen, *both))

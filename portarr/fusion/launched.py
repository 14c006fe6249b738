"""A graph as a primitive, whose gradient and whose batches are fused kernels too."""

from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.batches import spread_over, with_rank
from portarr.dispatch.calls import lifted
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import type_of
from portarr.dispatch.op import Op
from portarr.dispatch.primitive import Primitive, Pull, bind
from portarr.dispatch.registry import backend_of
from portarr.dispatch.routes import announce
from portarr.fusion.compiler import Compiler, Launch, choose
from portarr.fusion.graph import Graph, Output, evaluate, indexed
from portarr.fusion.table import stages
from portarr.grad.tape import TAPED
from portarr.standard.operands import copy, filled


class Launched(Op[..., tuple[Array, ...]]):
    """`graph` with these scalars, as a function of its inputs, which broadcast to `shape`."""

    linearises = True
    announced = False

    def __init__(
        self,
        name: str,
        graph: Graph,
        scalars: Sequence[float],
        shape: tuple[int, ...],
        fuse: Callable[..., Any],
    ) -> None:
        """`fuse(name, f, *arrays)` must run the function `f(xp, *arrays)` as a kernel."""
        Primitive.__init__(self, name)
        self.graph, self.scalars, self.shape, self.fuse = graph, scalars, shape, fuse
        self.generic, self.gradient_rule, self.ours = self._evaluated, None, True
        self.candidates = {}
        uniform = any(graph.nodes[node].uniform for node, _ in graph.outputs)
        if not uniform and len(stages(graph)) == 1:
            self.batch = self._batch

    def launch(self, arrays: Sequence[Array]) -> Launch:
        into = (None,) * len(self.graph.outputs)
        return Launch(self.graph, [[x] for x in arrays], [self.shape], self.scalars, into)

    def compiler(self, backend: Backend, arrays: Sequence[Array]) -> Compiler | None:
        """The compiler that takes these real arrays, if any. The watchers are told of it."""
        if 0 in self.shape:
            announce(self.name, backend.name, "native", "there are no elements")
            return None
        compiler, reason = choose(backend, self.launch(arrays))
        announce(self.name, backend.name, compiler.kind if compiler else "generic", reason)
        return compiler

    def by(self, compiler: Compiler, *arrays: Array) -> tuple[Array, ...]:
        """The outputs, from that compiler's kernel."""
        launch, xp = self.launch(arrays), backend_of(arrays[0]).xp
        for i, (x, given) in enumerate(zip(arrays, self.graph.inputs, strict=True)):
            if not (compiler.broadcasts or given.uniform or tuple(x.shape) == self.shape):
                launch.columns[i] = [xp.broadcast_to(x, self.shape)]
        return tuple([column[0] for column in compiler.run([launch])[0]])

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        compiler = self.compiler(backend, args)
        return self.generic if compiler is None else lambda *arrays: self.by(compiler, *arrays)

    def _evaluated(self, *arrays: Array, graph: Graph | None = None) -> tuple[Array, ...]:
        arrays = tuple(lifted(arrays))
        like = arrays[self.graph.lead]
        scalars = [filled(like, (), self.graph.dtype, value) for value in self.scalars]
        shape = self.shape if indexed(self.graph) else None
        outputs = evaluate(graph or self.graph, backend_of(like), arrays, scalars, shape)
        return tuple(map(copy, outputs))

    def _wide(self, xp: Any, *arrays: Array) -> tuple[Array, ...]:
        """The outputs before they are rounded, as a fused function computes them."""
        graph = self.graph
        outputs = (Output(o.node, graph.dtype) if o.dtype in FLOATING else o for o in graph.outputs)
        return self._evaluated(*arrays, graph=graph._replace(outputs=tuple(outputs)))

    def _stretched(self, x: Array) -> Array:
        shape = type_of(x).shape
        return x if shape in ((), self.shape) else namespace(x).broadcast_to(x, self.shape)

    def linearise(self, args: Sequence[Any], wanted: Sequence[int]) -> tuple[Any, Pull | None]:
        def pull(gs: list[Array | None]) -> Sequence[Array]:
            used = [i for i, g in enumerate(gs) if g is not None]

            def gradient(xp: Any, *arrays: Array) -> list[Array]:
                row = list(arrays[: len(args)])

                def forward(inputs: list[Array]) -> list[Array]:
                    given = dict(zip(wanted, inputs, strict=True))
                    outputs = self._wide(xp, *(given.get(i, x) for i, x in enumerate(row)))
                    return [outputs[i] for i in used]

                return TAPED.vjp(forward, [row[i] for i in wanted])[1]([*arrays[len(args) :]])

            arrays = [*map(self._stretched, args), *(gs[i] for i in used)]
            return self.fuse(f"{self.name}_grad", gradient, *arrays)

        return bind(self, args), pull

    def _batch(self, size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Array, ...]:
        shape, whole = (size, *self.shape), spread_over(size, mapped, arrays)
        stretched = (namespace(x).broadcast_to(with_rank(x, len(self.shape)), shape) for x in whole)
        return self.fuse(self.name, self._wide, *stretched)

"""Host kernels as the routes of operations, for any backend with host memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import portarr as pa
from portarr.dispatch.cache import Plans
from portarr.dispatch.known_routes import by_signature
from portarr.plugin import COMPLEX, DTYPES, Array, Backend, Type, dtype_of, operation_of, route
from portarr.tree.structure import token
from portarr_ext.host.llvm import jit
from portarr_ext.host.rules import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.routine import Memory, Routine
from portarr_ext.lowering.views import View
from portarr_ext.pools import GRADIENTS

_TINY, _MANY = 4, 1024


class HostRoutes:
    """A subclass says which of its backend's arrays a kernel cannot take."""

    def __init__(self, backend: Backend, array_type: type[Any], memory: Memory) -> None:
        self.backend, self.array_type, self.memory = backend, array_type, memory

    def declines(self, *values: Any) -> str | None:
        """Why a kernel cannot take the arrays among `values`, if it cannot."""
        raise NotImplementedError

    def kernel(
        self,
        function: Callable[..., Any],
        over: Mapping[int, int] | None = None,
        any_order: bool = False,
    ) -> Callable[..., Any]:
        """An operation as a program of one node. The options are those of a `Routine`."""
        op, plans, array_type = operation_of(function), Plans[Any](signatures=256), self.array_type

        def planned(args: Sequence[Any]) -> Routine | None:
            kinds = [
                Type(tuple(x.shape), dtype_of(x)) if isinstance(x, array_type) else x for x in args
            ]
            types = [x for x in kinds if type(x) is Type]

            def lower(lowering: Lowering, *views: View) -> Any:
                given = iter(views)
                return lowering.call(op, *[next(given) if type(x) is Type else x for x in kinds])

            if not HOST.lowers(op, kinds):
                return None
            return Routine(HOST, self.memory, lower, types, over, True, any_order)

        def run(*args: Any) -> Any:
            key = tuple(
                [(x.shape, x.dtype) if isinstance(x, array_type) else token(x) for x in args]
            )
            routine = (plans.get(key) or [plans.add(key, planned(args))])[0]
            if routine is None:  # an array is empty
                return op.generic(*args)
            return routine.run(*[x for x in args if isinstance(x, array_type)])

        run.__name__ = op.name
        return run

    def route(
        self,
        function: Callable[..., Any],
        declines: Callable[..., str | None] | None = None,
        run: Callable[..., Any] | None = None,
    ) -> None:
        """Register the `kernel` of `function`, or else `run`, as a route of it."""

        def refuses(*args: Any) -> str | None:
            if reason := self.declines(*args) or (declines(*args) if declines else None):
                return reason
            arrays = [x for x in args if isinstance(x, self.array_type)]
            if odd := [name for name in map(dtype_of, arrays) if name not in DTYPES - COMPLEX]:
                return f"kernels have no {odd[0]}"
            return jit.declines(math.prod(x.shape) for x in arrays)

        vars(refuses)["by_signature"] = getattr(declines, "by_signature", None)
        register = route(function, self.backend.name, kind="kernel", declines=refuses)
        register(run or self.kernel(function))

    def route_pools(self) -> None:
        for function in (*GRADIENTS, *GRADIENTS.values()):
            # Their results follow their argument's layout, as for channels-last.
            self.route(function, run=self.kernel(function, any_order=True))

    def route_tiny_products(self) -> None:
        kernel = self.kernel(pa.batched_matmul)

        def tiny_product(
            a: Array, b: Array, c: Any = None, alpha: Any = 1, beta: Any = 1, out: Any = None
        ) -> Array:
            return kernel(a, b, c, alpha, beta, None)

        for function in (pa.matmul, pa.batched_matmul):
            self.route(function, _not_tiny, tiny_product)


@by_signature
def _not_tiny(a: Array, b: Array, *rest: Any) -> str | None:
    sides = a.shape[-2], a.shape[-1], b.shape[-1]
    if max(sides) > _TINY or min(sides) == 0:
        return f"it is for matrices of at most {_TINY} rows and columns"
    if max(math.prod(a.shape[:-2]), math.prod(b.shape[:-2])) < _MANY or 0 in (*a.shape, *b.shape):
        return f"it is for batches of at least {_MANY}"
    return None if dtype_of(a) in ("float32", "float64") else "it is for float32 and float64"

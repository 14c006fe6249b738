"""An operation whose parts take their own routes, and so bring their gradients and batches."""

from collections.abc import Callable
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.arrays import common_backend
from portarr.dispatch.backend import Backend, Wrapper
from portarr.dispatch.op import Op
from portarr.dispatch.watching import run_ours


class Composite(Op[..., Any]):
    """An operation whose generic body is no fallback, so that watchers hear only of its parts.

    Stand-ins follow that body, unless it is given a gradient rule. One that has such a rule must
    take an array first.
    """

    announced = False

    def __call__(self, *args: Any) -> Any:
        if routes.traps and (trap := routes.trap()):
            return trap.call(self.name, self, *args)
        backend = common_backend(self.name, args)
        if isinstance(backend, Wrapper):
            if self.ours and not self.linearises:
                return run_ours(self.generic, *args)
            whole = self.linearises
        else:
            backend.load_routes()
            whole = bool(self.candidates.get(backend.name))
        return super().__call__(*args) if whole else self.take(self.generic, backend, args, {})

    def choose(self, backend: Backend, args: Any, kwargs: Any) -> Callable[..., Any]:
        backend.load_routes()
        routed = self.candidates.get(backend.name)
        return super().choose(backend, args, kwargs) if routed else self.generic

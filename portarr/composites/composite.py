"""An operation whose parts take their own routes, and so bring their gradients and batches."""

from collections.abc import Sequence
from typing import Any

from portarr.batching.batch import batched
from portarr.dispatch.arrays import common_backend
from portarr.dispatch.backend import Backend, Wrapper
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.op import Op
from portarr.dispatch.registry import find_backend


class Composite(Op[..., Any]):
    """An operation whose generic body is no fallback, so that watchers hear only of its parts.

    Stand-ins follow that body, unless it is given a gradient rule. One that has such a rule must
    take an array first.
    """

    announced = False

    def __init__(self, generic: Any) -> None:
        super().__init__(generic)
        self.batch = self._batch

    def __call__(self, *args: Any) -> Any:
        backend = common_backend(self.name, args)
        if isinstance(backend, Wrapper):
            whole = self.linearises
        else:
            backend.load_routes()
            whole = bool(self.candidates.get(backend.name))
        return super().__call__(*args) if whole else self._follow(backend, args)

    def _follow(self, backend: Backend, args: Any) -> Any:
        if backend.scope is None:
            return self.generic(*args)
        with backend.scope(next(filter(find_backend, args))):
            return self.generic(*args)

    def _batch(self, size: int, mapped: Sequence[bool], *args: Any) -> Any:
        return batched(self.generic, site_of(args[0]), size, mapped, args)

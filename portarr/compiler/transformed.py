"""`value_and_grad` or `vmap` of a compiled function, which is one program where it can be."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from portarr.compiler.captures import Captures
from portarr.compiler.compiled import Compiled, Launch
from portarr.dispatch.interpreter import current


@dataclass(frozen=True)
class Transformed:
    """The function to capture. It is a tree, so a bound method's object is still an argument."""

    transformation: Callable[..., Any]
    options: tuple[tuple[str, Hashable], ...]
    __wrapped__: Callable[..., Any]
    compile: Callable[[Callable[..., Any], Captures], Callable[..., Any]]
    captures: Captures
    """The function's programs. They serve it wherever the transformation is not compiled."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        plain = functools.partial(self.compile(self.__wrapped__, self.captures))
        return self.transformation(plain, **dict(self.options))(*args, **kwargs)


class WherePossible(Captures):
    """The programs of a `Transformed`, until a call that no program can take just as it is.

    From then on the transformation follows the compiled function, as it does under any other.
    """

    _possible = True

    def launch(
        self, f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Compiled, Launch] | None:
        if not self._possible or current.get():
            return None
        try:
            found = super().launch(f, args, kwargs)
        except Exception:  # a fault of the user's comes again from the transformation itself
            found = None
        self._possible = found is not None and found[0].runs_whole(found[1])
        return found if self._possible else None

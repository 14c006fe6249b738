"""Changing a library's class or module for just as long as some thread needs that."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from portarr.dispatch.forks import ShortLock

_patching = ShortLock()


class Patch:
    """A context, which threads may share, inside which some attributes of a class are replaced."""

    def __init__(self, cls: type | ModuleType, wrappers: dict[str, Callable[[Any], Any]]) -> None:
        """Each wrapper makes the new attribute of the old."""
        self._cls, self._old = cls, {name: vars(cls).get(name) for name in wrappers}
        self._new = {name: wrap(getattr(cls, name, None)) for name, wrap in wrappers.items()}
        self._users = 0

    def install(self, installed: bool) -> None:
        """Put the new attributes in place, or the old ones."""
        for name, value in (self._new if installed else self._old).items():
            if value is None:  # it was inherited, or absent
                delattr(self._cls, name)
            else:
                setattr(self._cls, name, value)

    def __enter__(self) -> None:
        with _patching.lock:
            self._users += 1
            if self._users == 1:
                self.install(True)

    def __exit__(self, *error: object) -> None:
        with _patching.lock:
            self._users -= 1
            if not self._users:
                self.install(False)

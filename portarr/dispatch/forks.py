"""Locks that a forked child never finds held by a thread that it does not have."""

import os
import sys
import threading


class ShortLock:
    """A lock for a few lines of bookkeeping. A forked child gets a new one. It is never freed."""

    def __init__(self) -> None:
        self._renew()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()


_awaited: list["threading.RLock"] = []
_held: list["threading.RLock"] = []


def lock_that_forks_await() -> "threading.RLock":
    """For work that a child could not take up halfway, such as an import or a compilation."""
    _awaited.append(lock := threading.RLock())
    return lock


def _before_a_fork() -> None:
    for lock in _awaited:  # which grows meanwhile, if the import that is awaited makes a lock
        lock.acquire()
        _held.append(lock)


def _after_a_fork() -> None:
    locks, _held[:] = _held[::-1], []
    for lock in locks:
        lock.release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_before_a_fork, after_in_parent=_after_a_fork, after_in_child=_after_a_fork
    )

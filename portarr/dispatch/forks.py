"""Locks that a forked child never finds held by a thread that it does not have."""

import os
import sys
import threading


class ShortLock:
    """For a few lines of bookkeeping. A child gets a new `lock`. It is never freed."""

    def __init__(self) -> None:
        self._renew()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()


def lock_that_forks_await() -> "threading.RLock":
    """For work that a child could not take up halfway, such as an import or a compilation."""
    lock = threading.RLock()
    if sys.platform != "win32":
        free = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=free, after_in_child=free)
    return lock

"""The pool of threads that runs serial, GIL-free kernels side by side."""

import contextlib
import functools
import importlib.util
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any


def count() -> int:
    """How many threads kernels may use: the process's CPUs, or `OMP_NUM_THREADS` if fewer."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(asked)) if asked.isdecimal() and int(asked) else cpus


@functools.cache
def _helper(pid: int, number: int) -> SimpleQueue[Callable[[], None]]:
    """The queue of one thread. A forked child has none of its parent's, and so gets its own.

    An executor's futures would make each hand-over about twice as slow.
    """
    jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name=f"portarr-{number}", daemon=True).start()
    return jobs


class _Blas:
    """BLAS's thread count is one setting for the process, so its users are counted."""

    def __init__(self) -> None:
        from threadpoolctl import ThreadpoolController

        self.libraries = ThreadpoolController().select(user_api="blas")
        self.lock = threading.Lock()
        self.users = 0
        self.limit: Any = None

    @contextlib.contextmanager
    def serial(self) -> Iterator[None]:
        with self.lock:
            if not self.users:
                self.limit = self.libraries.limit(limits=1)
            self.users += 1
        try:
            yield
        finally:
            with self.lock:
                self.users -= 1
                if not self.users:
                    self.limit.restore_original_limits()


_blas: dict[int, _Blas] = {}
_CAN_HOLD_BLAS = importlib.util.find_spec("threadpoolctl") is not None


def _serial_blas() -> contextlib.AbstractContextManager[None]:
    pid = os.getpid()
    return (_blas.get(pid) or _blas.setdefault(pid, _Blas())).serial()


def split(
    work: Callable[[int, int], object], size: int, grain: int = 1, *, blas: bool = False
) -> None:
    """Call `work(start, stop)` on parts of `range(size)`, none much shorter than `grain`.

    `blas` says that `work` calls BLAS, which is then held to one thread while several work.
    Without threadpoolctl it cannot be, and so is left to share the work out itself.
    """
    threads = min(count(), size // grain) if size >= 2 * grain else 1
    # As Python ends, a new thread would never run.
    if threads == 1 or (blas and not _CAN_HOLD_BLAS) or sys.is_finalizing():
        work(0, size)
        return
    # More parts than threads, taken in turn, so that a thread that starts late costs little.
    parts = min(4 * threads, size // grain)
    # With no GIL, a shared iterator may give a part twice. Each thread stops at one None.
    todo = deque([*range(parts), *[None] * threads])
    errors: list[BaseException] = []
    held = [work]

    def drain() -> None:
        while (part := todo.popleft()) is not None:
            held[0](size * part // parts, size * (part + 1) // parts)

    def assist(turn: threading.Lock) -> None:
        if turn.acquire(blocking=False):
            try:
                drain()
            except BaseException as error:
                errors.append(error)
            finally:
                turn.release()

    turns = [threading.Lock() for _ in range(threads - 1)]
    with _serial_blas() if blas else contextlib.nullcontext():
        try:
            with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting
                for number, turn in enumerate(turns):
                    _helper(os.getpid(), number).put(functools.partial(assist, turn))
            drain()
        finally:
            # This waits for a helper that is writing, and keeps out one that has not begun.
            for turn in turns:
                turn.acquire()
            held.clear()  # a job that waits behind another caller's must not keep arrays alive
    if errors:
        raise errors[0]

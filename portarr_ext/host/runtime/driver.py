"""The native code that goes through a list of kernels, and that helps with them on other threads.

A kernel's result is how many to skip, which is negative in a loop, or `PAUSED` to return to Python.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from portarr_ext.host.llvm import jit
from portarr_ext.host.llvm.code import Code, Lanes
from portarr_ext.host.llvm.pointers import Pointer
from portarr_ext.host.runtime.frames import Task

PAUSED = 1 << 40
_BETWEEN_SIGNALS = 1 << 28
"""After so many cycles a loop returns to Python, which may have a Ctrl-C to raise."""
_SPINS, _YIELDS = 64, 256
"""An idle thread offers its core after so many looks, and sleeps after so many offers."""
APART = 16
"""Words that different threads write are this far apart."""
_ASLEEP, BELL, ACQUIRE, RELEASE, BOARD, NUMBER = range(1, 7)
"""A thread's words, after its next task: a flag, the lock on which it sleeps, that lock's
functions, the board's address, and the thread's number."""


class Entry(NamedTuple):
    """One kernel of a list."""

    kernel: Any
    frame: Any
    rows: Any
    columns: Any
    task_rows: Any
    task_columns: Any
    tasks_across: Any
    tasks: Any
    threads: Any
    cycles: Any

    @classmethod
    def at(cls, place: Pointer) -> "Entry":
        return cls(*[place[i] for i in range(len(cls._fields))])

    def run(self, number: Lanes, slots: Pointer, scratch: Pointer) -> Lanes:
        """Do one task."""
        down = (number.astype("uint32") // self.tasks_across.astype("uint32")).astype("int64")
        top, left = down * self.task_rows, (number - down * self.tasks_across) * self.task_columns
        bottom = (top + self.task_rows).at_most(self.rows)
        right = (left + self.task_columns).at_most(self.columns)
        return Task(slots, top, bottom, left, right, scratch).run(self.kernel, self.frame)


class Board:
    """The memory through which the thread that drives a list shares a kernel's tasks."""

    WORDS = 3 * APART
    """And `APART` more for each thread."""

    def __init__(self, address: Lanes) -> None:
        self.code, words = address.code, Pointer.at(address, "int64")
        self.turn, self.entry, self.slots, self.scratch, self.scratch_size, self.driving = (
            words + i for i in range(6)
        )
        self.allowed = words + 6
        """How many threads this run may use. Helpers from that number up sleep."""
        self.present = words + APART
        """Twice the number of helpers at work, and 1 while more may join."""
        self._next = words + self.WORDS

    def sleep(self, thread: Lanes) -> None:
        """Until the thread is rung for. One that misses its ring gets the next kernel's."""
        own = self.next_task(thread)
        (own + _ASLEEP).release(1)
        self.code.call_at(own[ACQUIRE], own[BELL], self.code.number(1))

    def ring(self, thread: Lanes) -> None:
        own = self.next_task(thread)
        with self.code.when((own + _ASLEEP).acquire() != 0):
            (own + _ASLEEP).release(0)
            self.code.call_at(own[RELEASE], own[BELL])

    def next_task(self, thread: Any) -> Pointer:
        return self._next + thread * APART

    def work(self, thread: Lanes) -> None:
        """Do a thread's own run of tasks, which its cache may hold, and then what others left."""
        code, slots = self.code, Pointer.at(self.slots.load(), "int64")
        entry = Entry.at(Pointer.at(self.entry.load(), "int64"))
        scratch = Pointer.at(self.scratch.load() + thread * self.scratch_size.load(), "uint8")
        threads = entry.threads.at_most(self.allowed.load())
        with code.when(thread < threads):
            for i in code.range(0, threads):
                owner = (thread + i) % threads
                end, taken = entry.tasks * (owner + 1) // threads, code.variable(0)

                def another(owner: Lanes = owner, end: Lanes = end, taken: Any = taken) -> Lanes:
                    taken.value = self.next_task(owner).fetch_add(1)
                    return taken.value < end

                with code.as_long_as(another):
                    entry.run(taken.value, slots, scratch)

    def share(self, place: Pointer, entry: Entry) -> None:
        """Do an entry's tasks with whichever helpers come. None that is late is waited for."""
        self.entry.store(place.address)
        threads = entry.threads.at_most(self.allowed.load())
        for thread in self.code.range(0, threads):
            self.next_task(thread).store(entry.tasks * thread // threads)
        self.present.fetch_add(1)
        self.turn.fetch_add(1)
        for thread in self.code.range(1, threads):
            self.ring(thread)
        self.work(self.code.number(0))
        self.present.fetch_add(-1)
        _wait(self.code, lambda looks: self.present.acquire() != 0)


def _wait(code: Code, waiting: Callable[[Lanes], Lanes]) -> None:
    looks = code.variable(0)
    with code.as_long_as(lambda: waiting(looks.value)):
        looks.value += 1
        if jit.cpu().x86:
            code.call("llvm.x86.sse2.pause", [])
        elif jit.cpu().arm:
            code.call("llvm.aarch64.hint", [code.number(1, "int32")])  # `yield`
        with code.when(looks.value % _SPINS == 0):
            code.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", [], "int32")


def _drive(code: Code, *parameters: Lanes) -> None:
    """It returns where to go on from, or -1 less the position of an entry that paused."""
    entries, first, end, slots, scratch, scratch_size, shared, allowed = parameters
    board, at, spent = Board(shared), code.variable(first), code.variable(0)
    with code.when(shared != 0):
        board.slots.store(slots)
        board.scratch.store(scratch)
        board.scratch_size.store(scratch_size)
        board.allowed.release(allowed)
        board.driving.release(1)
    going = code.variable(code.number(True, "bool"))
    with code.as_long_as(lambda: going.value & (at.value < end)):
        entry = Entry.at(place := Pointer.at(entries, "int64") + at.value * len(Entry._fields))
        together, jump = (shared != 0) & (entry.threads > 1), code.variable(0)
        with code.when(together):
            board.share(place, entry)
        table, memory = Pointer.at(slots, "int64"), Pointer.at(scratch, "uint8")
        with code.when(entry.tasks == 1):  # the only kind that jumps
            whole = Task(table, code.number(0), entry.rows, code.number(0), entry.columns, memory)
            jump.value = whole.run(entry.kernel, entry.frame)
        for task in code.range(0, (together | (entry.tasks == 1)).select(0, entry.tasks)):
            entry.run(task, table, memory)
        spent.value += entry.cycles
        paused = jump.value == PAUSED
        at.value = paused.select(-1 - at.value, at.value + 1 + jump.value)
        going.value = ~paused & ((jump.value >= 0) | (spent.value < _BETWEEN_SIGNALS))
    with code.when(shared != 0):
        board.driving.release(0)
    code.leave(at.value)


def _help(code: Code, own_words: Lanes) -> None:
    """A helper thread's whole life. It never returns, and never needs the GIL."""
    words = Pointer.at(own_words, "int64")
    board, thread, seen = Board(words[BOARD]), words[NUMBER], code.variable(-1)

    def patient(looks: Lanes) -> Lanes:
        soon = (looks < _SPINS * _YIELDS) | (board.driving.acquire() != 0)
        return soon & (board.turn.acquire() == seen.value) & (thread < board.allowed.acquire())

    with code.as_long_as(lambda: code.number(True, "bool")):
        seen.value = board.turn.acquire()
        with code.when((board.present.fetch_add(2) & 1) != 0):
            board.work(thread)
        board.present.fetch_add(-2)
        _wait(code, patient)
        with code.when((board.turn.acquire() == seen.value) | (thread >= board.allowed.acquire())):
            board.sleep(thread)


def native(address: int, parameters: int) -> Any:
    """A compiled function, as one that lets go of the GIL."""
    words = [ctypes.c_void_p] * parameters  # to which ctypes converts an int soonest
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *words)(address)
    function.address = address  # which keeps its code loaded
    return function


@functools.cache
def address() -> int:
    """Of `drive(entries, first, end, slots, scratch, scratch_size, board, allowed)`.

    With a board of 0, the calling thread works alone.
    """
    return jit.compiled(_drive, 8)


@functools.cache
def driver() -> Any:
    return native(address(), 8)


@functools.cache
def helper() -> int:
    """The address of `help(own_words)`, which is where a helper thread starts."""
    return jit.compiled(_help, 1)

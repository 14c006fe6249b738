"""A fused function or a rule is traced once, and never gives a stale result for it."""

import math
import random
import types
from dataclasses import dataclass

import cloudpickle
import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance import oracles_optim as oracles

X = np.linspace(0.5, 2, 6)
SCALE = 2.0


def test_new_numbers_need_no_new_trace():
    calls = []

    @pa.fuse
    def f(xp, x, weight, *, shift):
        calls.append(1)
        return x * (1 - weight) + shift, x / weight

    for n in range(1, 9):
        assert_close(f(X, 0.1 * n, shift=n), (X * (1 - 0.1 * n) + n, X / (0.1 * n)))
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("f", "values"),
    [
        (lambda xp, x, v: x + 1 if v > 3 else x - v, range(8)),
        (lambda xp, x, v: x * math.sqrt(v), [0.5 * n for n in range(8)]),
        (lambda xp, x, v: x**v, [2, 0.5, 3, 2.5, 1.5, 2, -1, 0]),
        (lambda xp, x, v: sum([x] * v), [1, 2, 3, 2]),
        (lambda xp, x, v: xp.clip(x, 0.0, v), [1.0, 1.5, 1]),
        (lambda xp, x, v: xp.copysign(x, v), [0.0, -0.0]),
        (lambda xp, x, v: getattr(xp, v)(x), ["sin", "cos"]),
        (lambda xp, x, v: x * (2 if v is True else 3), [True, 1, None, False]),
        (lambda xp, x, v: x * v[0], [[1.0], [2.0]]),
    ],
)
def test_arguments_that_are_read(f, values):
    fused = pa.fuse(f)
    for value in values:
        assert_close(fused(X, value), f(np, X, value))


def test_what_a_function_reads_from_outside(monkeypatch):
    cell, settings = 1.0, types.SimpleNamespace(scale=1.0)

    def own(xp, x):
        return x * own.scale

    @dataclass
    class Scaling:
        scale: float

        def __call__(self, xp, x):
            return x * self.scale

    scaling, inner = Scaling(1.0), pa.fuse(lambda xp, x: x * cell)
    reads = (lambda xp, x: x * SCALE), (lambda xp, x: x * settings.scale), (lambda xp, x: inner(x))
    functions = [inner, *map(pa.fuse, (*reads, own, scaling))]
    for cell in map(float, range(1, 8)):
        monkeypatch.setitem(globals(), "SCALE", cell)
        settings.scale = own.scale = scaling.scale = cell
        assert_close([f(X) for f in functions], [X * cell] * len(functions))


def test_a_function_that_draws_a_number_draws_at_each_call():
    f = pa.fuse(lambda xp, x: x + random.random())
    assert len({f(X)[0] for _ in range(3)}) == 3


def test_a_function_that_has_run_can_be_sent_to_a_worker():
    f = pa.fuse(lambda xp, x: x + 1)
    f(X)
    assert_close(cloudpickle.loads(cloudpickle.dumps(f))(X), X + 1)


def test_a_rule_is_traced_once_for_a_whole_schedule():
    calls = []

    @dataclass(frozen=True)
    class Counted(optim.Adam):
        def apply(self, xp, state, x, dx, t):
            calls.append(1)
            return super().apply(xp, state, x, dx, t)

    grads = np.random.default_rng(0).standard_normal((8, 6))
    state, x = optim.setup(Counted(lambda t: 0.1 / t), X), X
    for dx in grads:
        state, x = optim.update(state, x, dx)
    assert_close(x, oracles.adam(X, grads, lambda t: 0.1 / t))
    assert len(calls) == 1


def test_a_rule_sees_a_changed_global(monkeypatch):
    @dataclass(frozen=True)
    class Scaled(optim.Rule):
        def apply(self, xp, state, x, dx, t):
            return state, SCALE * dx

    state = optim.setup(Scaled(), X)
    for scale in range(8):
        monkeypatch.setitem(globals(), "SCALE", float(scale))
        assert_close(optim.update(state, X, X)[1], X - scale * X)

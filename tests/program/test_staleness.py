"""A compiled function gives what the plain one would give now, or raises."""

import functools
import itertools
import math
import random
import sys
import threading
import types
import warnings
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

SCALE, TABLE = 2.0, {"shift": np.zeros(2)}
X = np.array([1.0, 2.0])


def scaled(x):
    return x * SCALE + TABLE["shift"]


@dataclass
class Model:
    w: np.ndarray
    power: int = 1
    rate: float = 1.0

    def forward(self, x):
        return self.rate * self.w * x**self.power

    @pa.compile
    def decorated(self, x):
        return self.forward(x)


def test_it_is_captured_once_for_each_signature(counted):
    f = counted(lambda x, power=1: x**power)
    for _ in range(2):
        for x, power in (X, 1), (X + 1, 1), (X, 2), (X[:1], 2), (X.astype("float32"), 2):
            assert_close(f(x, power=power), x**power)
    assert len(f.captures) == 4


def test_equal_values_of_different_types_are_different_signatures():
    f = pa.compile(lambda x, a: (x, type(a).__name__))
    assert [f(X, a)[1] for a in (1, True, 1)] == ["int", "bool", "int"]


def test_a_float_is_an_input(counted, device):
    f, x = (
        counted(lambda x, lr: (x - lr * (1 - lr) * x, lr / 2)),
        pa.to_device(X, device, dtype="float32"),
    )
    for lr in 0.1, 0.25, -3.0:
        y, half = f(x, lr)
        assert_close(y, X - lr * (1 - lr) * X)
        assert type(half) is float and half == lr / 2
    assert len(f.captures) == 1


def test_a_float_whose_value_is_needed_joins_the_signature(counted):
    branching = counted(lambda x, a: x * a if a > 0 else -x)
    assert_close([branching(X, a) for a in (2.0, 3.0, -1.0, 4.0)], [2 * X, 3 * X, -X, 4 * X])
    assert len(branching.captures) == 2
    for f in math.sqrt, np.sqrt, lambda a: float(str(a)), lambda a: {4.0: 2, 9.0: 3}[a]:
        rooted = pa.compile(lambda x, a, f=f: x * f(a))
        assert_close([rooted(X, a) for a in (4.0, 9.0)], [X * f(4.0), X * f(9.0)])


def test_a_changed_closure_is_seen():
    scale, weights, options = 2.0, np.ones(2), types.SimpleNamespace(flip=False)
    plain = lambda x: (-x if options.flip else x) * scale * weights  # noqa: E731
    f = pa.compile(plain)
    assert_close(f(X), plain(X))
    scale = 3.0
    assert_close(f(X), plain(X))
    weights = np.array([1.0, 5.0])
    assert_close(f(X), plain(X))
    weights[0] = 7
    assert_close(f(X), plain(X))
    options.flip = True
    assert_close(f(X), [-21.0, -30.0])


@pytest.mark.parametrize("name", ["torch:cpu", "mlx", "toygpu"])
def test_a_write_to_a_closed_over_array_is_seen(name):
    w, x = pa.to_device([np.ones(2), X], name, dtype="float32")
    f = pa.compile(lambda x: x * w)
    assert_close(f(x), X)
    w[0] = 5
    assert_close(f(x), [5.0, 2.0])


def test_a_changed_global_is_seen_through_the_functions_that_are_called(monkeypatch):
    f, module = pa.compile(lambda x: scaled(x)), sys._getframe().f_globals
    assert_close(f(X), 2 * X)
    monkeypatch.setitem(module, "SCALE", 3.0)
    assert_close(f(X), 3 * X)
    monkeypatch.setitem(TABLE, "shift", np.ones(2))
    assert_close(f(X), 3 * X + 1)
    monkeypatch.setitem(module, "scaled", lambda x: -x)
    assert_close(f(X), -X)


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model: pa.compile(model.forward),
        lambda model: pa.compile(functools.partial(Model.forward, model)),
        lambda model: pa.compile(lambda x: model.forward(x)),
        lambda model: model.decorated,
    ],
)
def test_a_changed_attribute_is_seen(compiled, monkeypatch):
    model = Model(np.ones(2))
    f = compiled(model)
    for name, value in ("w", X), ("power", 2), ("rate", 0.5):
        f(X)
        setattr(model, name, value)
        assert_close(f(X), model.forward(X))
    monkeypatch.setattr(Model, "forward", lambda self, x: -x)
    if not isinstance(f.__wrapped__, functools.partial) and f.__wrapped__.__name__ != "forward":
        assert_close(f(X), -X)


def test_results_are_new_arrays_that_later_calls_leave_alone(device):
    @pa.compile
    def f(x):
        xp = pa.namespace(x)
        return x * 2 + 1, x, x[:1], xp.ones(2), xp.reshape(x, (2, 1))

    x = pa.to_device(X, device, dtype="float32", copy=True)
    first = f(x)
    second = f(x + 1)
    if device.backend != "jax":
        for y in second:
            y[...] = 0
        x[...] = 0
    assert_close(first, (X * 2 + 1, X, X[:1], np.ones(2), X[:, None]))
    assert_close(f(x)[3], np.ones(2))


def test_one_array_passed_twice_is_one_array_and_two_are_two():
    f = pa.compile(
        lambda a, b: (pa.value_and_grad(lambda p: (p[0] * p[1]).sum())([a, b])[1], a is b)
    )
    assert_close(f(X, X), ([2 * X, None], True))
    assert_close(f(X, X + 1), ([X + 1, X], False))


def test_ties_in_the_result_are_kept():
    y = pa.compile(lambda tree: pa.fmap(lambda x: x + 1, tree))({"a": X, "b": X, "c": X.copy()})
    assert y["a"] is y["b"] is not y["c"]


def _sets_an_item(tree):
    tree["w"] = tree["w"] + 1


def _sets_an_attribute(tree):
    tree["model"].power += 1


def _writes(tree):
    tree["w"] += 1


@pytest.mark.parametrize(
    ("f", "named"),
    [
        (_sets_an_item, "tree.w"),
        (_sets_an_attribute, "tree.model.power"),
        (lambda tree: tree["log"].append(1), "tree.log"),
        (lambda tree: tree.pop("w"), "tree"),
        (_writes, "caller"),
    ],
)
def test_a_changed_argument_raises_and_is_left_as_it_was(f, named):
    tree = {"w": X.copy(), "model": Model(X.copy()), "log": []}
    with pytest.raises(pa.TraceError, match=named):
        pa.compile(f)(tree)
    assert_close(tree, {"w": X, "model": Model(X.copy()), "log": []})


def test_a_changed_object_without_arrays_raises():
    def f(x, counter):
        counter.calls += 1
        return x

    with pytest.raises(pa.TraceError, match=r"counter\.calls"):
        pa.compile(f)(X, types.SimpleNamespace(calls=0))


RNG, PYTHONS, TORCHS = np.random.default_rng(0), random.Random(0), torch.Generator()


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda: RNG.random(),
        lambda: PYTHONS.random(),
        lambda: float(torch.rand(())),
        lambda: float(torch.rand((), generator=TORCHS)),
        lambda: mx.random.uniform().item(),
    ],
)
def test_a_draw_from_a_stateful_generator_raises(draw):
    pa.namespace(torch.ones(1)), pa.namespace(mx.ones(1))
    with pytest.raises(pa.TraceError, match=r"portarr\.random"):
        pa.compile(lambda x: x * draw())(X)


def test_a_draw_from_a_generator_that_is_an_argument_raises():
    with pytest.raises(pa.TraceError, match="rng"):
        pa.compile(lambda x, rng: x * rng.random())(X, np.random.default_rng(0))


def test_many_captures_draw_one_warning_that_names_the_argument():
    f = pa.compile(lambda x, step: x + step)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close([f(X, step) for step in range(300)], [X + step for step in range(300)])
    (warning,) = caught
    assert "'step' keeps changing" in str(warning.message)
    assert len(f._captures._programs.all()) <= 256


def test_threads_share_one_function(device):
    def plain(x, a):
        xp = pa.namespace(x)
        return xp.sum(xp.tanh(x * a) * x + 1, axis=-1)

    f, found, start = pa.compile(plain), {}, threading.Barrier(4)

    def work(n):
        start.wait()
        for i in range(20):
            x = pa.to_device(np.full((1 + n % 2, 3000), n + i / 20), device, dtype="float32")
            found[n, i] = pa.to_device(f(x, 0.1 * n), "numpy")

    threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(found) == 80
    for (n, i), y in found.items():
        assert_close(y, plain(np.full((1 + n % 2, 3000), n + i / 20), 0.1 * n), rtol=1e-4)


def test_a_route_that_is_added_later_is_taken():
    @pa.op
    def double(x):
        return x * 2

    f = pa.compile(lambda x: double(x))
    assert_close(f(X), 2 * X)
    double.register("numpy")(lambda x: x * 3)
    assert_close(f(X), 3 * X)


def test_a_reloaded_function_and_its_defaults_are_seen():
    def scaled(x, a=1, *, b=0):
        return x * a + b

    f = pa.compile(lambda x: scaled(x))
    assert_close(f(X), X)
    scaled.__defaults__ = (2,)
    assert_close(f(X), 2 * X)
    scaled.__kwdefaults__["b"] = 5
    assert_close(f(X), 2 * X + 5)
    scaled.__code__ = (lambda x, a, *, b: x * a - b).__code__
    assert_close(f(X), 2 * X - 5)


def test_what_is_read_by_getattr_or_in_an_operator_is_seen():
    shift = [0]

    class Settings:
        scale = 1

        def __radd__(self, x):
            return x + shift[0]

    settings, name = Settings(), "scale"
    f = pa.compile(lambda x: x * getattr(Settings, "scale", 0) + (0 + settings))
    assert_close(f(X), X)
    setattr(Settings, name, 2)
    assert_close(f(X), 2 * X)
    shift[0] = 3
    assert_close(f(X), 2 * X + 3)


def endless_noise(rng):
    while True:
        yield rng.normal()


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter([X, 2 * X]),
        lambda: itertools.count(),
        lambda: map(float, range(9)),
        lambda: (X * i for i in range(9)),
        lambda: endless_noise(np.random.default_rng(0)),
    ],
)
def test_advancing_an_iterator_raises_and_holding_one_does_not(make):
    batches = make()
    next(batches)
    assert_close(pa.compile(lambda x, unused: 2 * x)(X, batches), 2 * X)
    with pytest.raises(pa.TraceError, match="drew from 'batches'"):
        pa.compile(lambda x: x + next(batches))(X)

"""A function that is called with many shapes, and the parts of a capture that go unwatched."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import portarr as pa
from portarr.compiler import captures
from portarr.dispatch import cache
from portarr_conformance import assert_close

X = np.arange(3.0)


def test_shapes_alone_draw_no_warning_even_beside_a_flag():
    f = pa.compile(lambda x, twice: x + x if twice else -x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for n in range(1, 40):
            assert_close(f(np.ones(n), n % 2 == 0), np.full(n, -1.0 if n % 2 else 2.0))


def test_an_int_that_changes_with_the_shapes_is_the_one_named():
    f = pa.compile(lambda x, count: x / count)
    with pytest.warns(pa.PortarrWarning, match="'count' keeps changing"):
        for n in range(1, 12):
            f(np.ones(n), n)


@pytest.mark.parametrize("packed", [lambda x: x, lambda x: {"x": x}])
def test_a_second_epoch_of_many_lengths_is_neither_captured_nor_walked(packed, monkeypatch):
    f = pa.compile(lambda batch: (batch["x"] if type(batch) is dict else batch).sum())
    lengths = np.random.default_rng(0).permutation(np.arange(1, 201)).tolist()
    assert [f(packed(np.ones(n))) for n in lengths] == lengths
    monkeypatch.setattr(captures, "Call", None)
    assert [f(packed(np.ones(n))) for n in lengths] == lengths


def test_fewer_programs_are_kept_if_each_holds_much(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 20 << 20)
    table = np.arange(1 << 16, dtype=np.float64)
    f = pa.compile(lambda x: (x[:, None] * table).sum())
    assert [f(np.ones(n)) for n in range(1, 41)] == [n * table.sum() for n in range(1, 41)]
    kept = f._captures._programs.all()
    assert 15 < len(kept) < 20
    assert {pair[1] for pairs in f._captures._entries.values() for pair in pairs} == {*kept}


def test_calls_that_differ_only_in_shapes_keep_their_own_constants():
    """Their entries are made from one text."""
    f = pa.compile(lambda x: {"size": x.shape[0], "y": x + 1})
    for n in (2, 3, 2, 3):
        assert_close(f(np.zeros(n)), {"size": n, "y": np.ones(n)})


def _with_rule(settings):
    @pa.op
    def scaled(x):
        return x * settings["value"]

    scaled.gradient(lambda dy, y, x: (lambda: dy * settings["slope"],))
    return scaled


WAYS = {
    "plainly": lambda f: f,
    "in a loop": lambda f: lambda x: pa.scan(lambda c, own: (c, f(own)), x[0], x)[1],
    "mapped": pa.vmap,
    "computed again": pa.remat,
    "compiled": pa.compile,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_users_rule_between_portarrs_own_is_watched(way):
    settings = {"value": 2.0, "slope": 5.0}
    scaled = WAYS[way](_with_rule(settings))
    f = pa.compile(pa.value_and_grad(lambda x: (3 * scaled(pa.relu(x + 1))).sum()))
    for change in {}, {"slope": 7.0}, {"value": 4.0}, {}:
        settings |= change
        assert_close(f(X), (np.array(18 * settings["value"]), np.full(3, 3 * settings["slope"])))
    assert f._captures.count == 3


def test_a_users_rule_for_one_of_portarrs_operations_is_watched(monkeypatch):
    settings, operation = {"slope": 5.0}, pa.softmax.op
    monkeypatch.setattr(operation, "gradient_rule", lambda dy, *_: (dy * settings["slope"],))
    f = pa.compile(pa.value_and_grad(lambda x: pa.softmax(x).sum()))
    for settings["slope"] in 5.0, 7.0:
        assert_close(f(X)[1], np.full(3, settings["slope"]))


def test_a_pullback_from_outside_is_watched_inside():
    settings = {"value": 2.0, "slope": 5.0}
    pull = pa.vjp(_with_rule(settings), X)[1]
    f = pa.compile(lambda dy: pull(dy))
    for settings["slope"] in 5.0, 7.0:
        assert_close(pa.leaves([f(X)])[0], X * settings["slope"])


def test_the_watch_goes_on_after_a_backward_pass_in_each_of_some_threads():
    def scales_found(_):
        settings = {"scale": 0.0}

        def descent(x):
            return pa.value_and_grad(lambda x: (x * x).sum())(x)[1] * settings["scale"]

        f = pa.compile(lambda x: descent(descent(x)) + settings["shift"])
        found = []
        for settings["scale"], settings["shift"] in (1.0, 0.0), (2.0, 0.0), (2.0, 1.0), (2.0, 1.0):
            found.append(f(X)[1])
        return found, f._captures.count

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(scales_found, range(8))] == [([4, 16, 17, 17], 3)] * 8


def test_the_watch_goes_on_after_an_error_in_portarrs_own_work():
    settings, before = {"scale": 2.0}, sys.gettrace()

    @pa.compile
    def f(x):
        try:
            return x + x[:2]
        except pa.ArgumentError:
            return x * settings["scale"]

    for settings["scale"] in 2.0, 3.0, 3.0:
        assert_close(f(X), X * settings["scale"])
    assert f._captures.count == 2 and sys.gettrace() is before


_LENGTH = 2


class _Length:
    def __index__(self):
        return _LENGTH


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x, n: xp.reshape(x, (n, -1)),
        lambda xp, x, n: xp.reshape(x, shape=[n, -1]),
        lambda xp, x, n: x[:n],
        lambda xp, x, n: x[None, ..., 1:n],
    ],
)
def test_a_users_code_that_portarr_calls_for_an_argument_is_watched(use, monkeypatch):
    f, x = pa.compile(lambda x: use(pa.namespace(x), x, _Length())), np.arange(6.0)
    for length in 2, 3:
        monkeypatch.setitem(globals(), "_LENGTH", length)
        assert_close(f(x), use(np, x, length))


def test_nodes_that_are_alike_keep_their_own_lines():
    def f(x, y):
        x = pa.namespace(x).reshape(pa.sigmoid(x)[1:], (2, 1)) * 2
        y = pa.namespace(y).reshape(pa.sigmoid(y)[1:], (2, 1)) * 2
        return x, y

    compiled, first = pa.compile(f), f.__code__.co_firstlineno + 1
    compiled(X, X + 1)
    lines = [node.line.number for node in compiled._captures._programs.all()[0].program.nodes]
    assert lines == [first] * (len(lines) // 2) + [first + 1] * (len(lines) // 2)


class _Axis(int):
    def __int__(self):
        return _LENGTH - 2


def test_a_users_code_that_an_operations_checks_call_is_watched(monkeypatch):
    x = np.arange(6.0).reshape(2, 3)
    f = pa.compile(lambda x: pa.softmax(x, axis=_Axis()))
    for axis in 0, 1:
        monkeypatch.setitem(globals(), "_LENGTH", axis + 2)
        assert_close(f(x), np.exp(x) / np.exp(x).sum(axis, keepdims=True))


def test_the_watch_goes_on_after_an_operation_has_refused_its_arguments():
    settings = {"scale": 2.0}

    @pa.compile
    def f(x):
        try:
            return pa.linear(x, x)
        except pa.ArgumentError:
            return x * settings["scale"]

    for settings["scale"] in 2.0, 3.0, 3.0:
        assert_close(f(X), X * settings["scale"])
    assert f._captures.count == 2

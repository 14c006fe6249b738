"""`trap_nans` and `profile`."""

import contextlib
import functools
import inspect
import math
import threading

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's own, of the same NaNs
each_way = pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])


def floats(device, *values):
    return pa.to_device(np.array(values, np.float32), device)


def marked(f, mark="here"):
    """The number of the line of `f` that ends with that comment."""
    lines, first = inspect.getsourcelines(f)
    (number,) = (n for n, text in enumerate(lines, first) if text.rstrip().endswith(f"# {mark}"))
    return number


@contextlib.contextmanager
def trapped(f, what):
    with pytest.raises(pa.NanError) as caught, pa.trap_nans():
        yield
    assert str(caught.value).startswith(f"{__file__}:{marked(f)}: {what} made a NaN")


def logs(x):
    xp = pa.namespace(x)
    y = xp.log(x)  # here
    return xp.sum(xp.where(y > 0, y, 0.0))


def lengths(x):
    xp = pa.namespace(x)
    squares = x * x  # here
    return xp.sum(xp.sqrt(squares))


@each_way
def test_the_first_nan_raises_though_it_is_selected_away(device, run):
    f, bad = run(logs), floats(device, math.e, -1)
    assert_close(f(bad), 1)
    with pa.trap_nans():
        assert_close(f(floats(device, math.e, 0)), 1)  # -inf is no NaN
    with trapped(logs, "log"):
        f(bad)
    assert_close(f(bad), 1)
    with trapped(logs, "log"):
        run(pa.vmap(logs))(floats(device, [1, 2], [math.nan, 1], [3, -1]))


@each_way
def test_operations_and_fused_functions_are_checked_whole(device, run):
    @pa.fuse
    def ratio(xp, a, b):
        return xp.where(b == 1, 0.0, a / b + (b - 1) / (b - 1))

    @pa.op
    def gap(tree):
        return {"gap": tree["x"] - tree["x"]}

    calls = {
        "gap": lambda x: gap({"x": x + math.inf}),
        "cross_entropy": lambda x: pa.cross_entropy(x + math.inf, x),
        "softmax": lambda x: pa.softmax(x - math.inf),
        "matmul": lambda x: pa.matmul(x[None, :] + math.inf, x[:, None]),
        "ratio": lambda x: ratio(x, x),
    }
    for name, f in calls.items():
        f(floats(device, 0, 1))
        with pytest.raises(pa.NanError, match=f": {name} made a NaN"), pa.trap_nans():
            run(f)(floats(device, 0, 1))
    with pa.trap_nans():
        assert_close(run(calls["ratio"])(floats(device, 1, 2)), [0, 2])


GRADIENTS = {
    "plain": pa.value_and_grad,
    "compiled": lambda f: pa.compile(pa.value_and_grad(f)),
    "of compiled": lambda f: pa.value_and_grad(pa.compile(f)),
    "around compiled": lambda f: pa.value_and_grad(functools.partial(pa.compile(f))),
    "each example's": lambda f: pa.vmap(pa.value_and_grad(f)),
}


@pytest.mark.parametrize("way", GRADIENTS)
def test_a_gradient_names_its_forward_line(device, way):
    gradient = GRADIENTS[way](lengths)
    with pa.trap_nans():
        assert_close(gradient(floats(device, -2, 3))[1], [-1, 1])
    with trapped(lengths, "the gradient of multiply"):
        gradient(floats(device, 0, 3))


@each_way
def test_checks_change_no_second_derivative(device, run):
    def cubes(x):
        return pa.namespace(x).sum(x**3)

    def slopes(x):
        return run(lambda x: pa.namespace(x).sum(x))(pa.value_and_grad(cubes)(x)[1])

    with pa.trap_nans():
        assert_close(pa.value_and_grad(slopes)(floats(device, 1, 2)), (15, [6, 12]))


FLOWS = {
    "scan": lambda f, x: pa.scan(lambda y, _: (y + f(x), None), 0 * x[1], length=2)[0] / 2,
    "cond": lambda f, x: pa.cond(x[1] > 0, f, lambda x: x[1], x),
    "while_loop": lambda f, x: pa.while_loop(lambda y: y < 0, lambda y: f(x), -x[1], max_steps=3),
    "remat": lambda f, x: pa.remat(f)(x),
}


@pytest.mark.parametrize("flow", FLOWS)
def test_inside_loops_and_branches(device, flow):
    with trapped(logs, "log"):
        pa.compile(lambda x: FLOWS[flow](logs, x))(floats(device, -1, 3))
    with trapped(logs, "log"):
        pa.vmap(lambda x: FLOWS[flow](logs, x))(floats(device, [1, 3], [-1, 3]))
    for way in ("compiled", "around compiled"):
        gradient = GRADIENTS[way](lambda x: FLOWS[flow](lengths, x))
        with pa.trap_nans():
            assert_close(gradient(floats(device, -2, 3)), (5, [-1, 1]))
        with trapped(lengths, "the gradient of multiply"):
            gradient(floats(device, 0, 3))


@each_way
def test_examples_that_a_branch_does_not_choose_raise_nothing(device, run):
    def root(x):
        return pa.cond(x > 0, pa.namespace(x).sqrt, lambda x: -x, x)

    f = run(pa.vmap(pa.value_and_grad(root)))
    with pa.trap_nans():
        assert_close(f(floats(device, 4, -1, 0)), ([2, 1, 0], [0.25, -1, -1]))
        assert_close(f(floats(device, -4, -1, 0)), ([4, 1, 0], [-1, -1, -1]))


@each_way
def test_nans_that_are_given_or_inside_a_formula_raise_nothing(device, run):
    def f(x, number):
        xp = pa.namespace(x)
        far = x - math.inf
        total = xp.sum(xp.exp(xp.logaddexp(far, far)))  # whose formula has -inf minus -inf
        return total, x * number, xp.where(x > 1, xp.nan, x) + 1, xp.full_like(x, xp.nan) * x

    def loss(w, x):
        return pa.namespace(w).sum(w * x)

    x, nan = floats(device, 1, 2), math.nan
    with pa.trap_nans():
        assert_close(run(f)(x, 2.0), (0, [2, 4], [2, nan], [nan, nan]))
        assert_close(run(f)(x, nan)[1], [nan, nan])
        assert_close(run(pa.value_and_grad(loss))(x, floats(device, nan, 1)), (nan, [nan, 1]))


@each_way
def test_a_step_in_place_is_whole_or_not_made(device, run):
    def step(params, state, grads):
        state, params = optim.update(state, params, grads, inplace=True)  # here
        return params, state

    params = [floats(device, 1, 2), floats(device, 3)]
    state, stepped = optim.setup(optim.Adam(lr=0.5), params), run(step)
    fine = [floats(device, 1, -1), floats(device, 1)]
    with pa.trap_nans():
        params, state = stepped(params, state, fine)
    with trapped(step, "update"):
        stepped(params, state, [fine[0], floats(device, math.inf)])
    assert_close(params, [[0.5, 2.5], [2.5]])
    assert_close(stepped(params, state, fine)[0], [[0, 3], [2]], atol=1e-5)


def test_other_threads_have_no_trap(device):
    f, found = pa.compile(logs), []
    other = threading.Thread(target=lambda: found.append(float(f(floats(device, math.e, -1)))))
    with trapped(logs, "log"):
        other.start()
        other.join()
        f(floats(device, math.e, -1))
    assert found == [pytest.approx(1)]


def test_a_profile_has_a_row_for_each_line_and_its_gradient(device):
    def loss(w, x, ids):
        def step(h, _):
            return pa.namespace(h).tanh(h), None  # in the loop

        y = x @ w  # here
        return pa.cross_entropy(pa.scan(step, y, length=5)[0], ids)

    given = np.ones((8, 4), np.float32), np.ones((16, 8), np.float32), np.zeros(16, np.int32)
    profile = pa.compile(pa.value_and_grad(loss)).profile(*pa.to_device(given, device))
    rows = {(row.line, row.gradient): row for row in profile.rows if row.file == __file__}
    assert rows[marked(loss), False].bytes == 16 * 4 * 4
    assert rows[marked(loss), True].bytes == 8 * 4 * 4
    assert rows[marked(loss, "in the loop"), False].bytes == 5 * 16 * 4 * 4
    assert all(row.seconds > 0 for row in rows.values())
    assert sum(row.seconds for row in profile.rows) == pytest.approx(profile.seconds)
    assert f"test_debugging.py:{marked(loss)} (gradient)  y = x @ w" in str(profile)


def test_a_profile_changes_no_argument_and_has_no_effect(device):
    seen = []

    @pa.compile
    def step(params, state, grads, scale):
        pa.callback(lambda: seen.append("called"))
        state, params = optim.update(state, params, scale * grads, inplace=True)  # here
        return params, state

    params = floats(device, 1, 2)
    state = optim.setup(optim.Adam(lr=0.5), params)
    profile = step.profile(params, state, floats(device, 1, -1), 2.0)
    assert [row.line for row in profile.rows] == [marked(step.__wrapped__)]
    assert not seen
    assert_close(step(params, state, floats(device, -1, 1), 2.0)[0], [1.5, 1.5], atol=1e-5)

"""`callback` and `remat`, plain and under each transformation."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

X = np.float32([[3, 1, 2], [6, 5, 4]])
each_way = pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])


def on_host(x):
    return pa.to_device(x, "numpy")


@each_way
def test_a_callback_takes_and_gives_trees(device, run):
    def both(tree, times):
        return {
            "sorted": np.sort(on_host(tree["x"])),
            "total": times * float(on_host(tree["x"]).sum()),
        }

    def f(x):
        like = {"sorted": x, "total": pa.namespace(x).sum(x)}
        found = pa.callback(both, {"x": x + 1}, 2, like=like)
        return found["sorted"] * found["total"]

    x, expected = pa.to_device(X, device), np.sort(X + 1) * [[18], [36]]
    assert_close(run(f)(x[0, :]), expected[0])
    assert_close(run(pa.vmap(f))(x), expected)
    assert pa.device_of(run(f)(x[0, :])) == pa.Device(device)


@each_way
def test_a_callback_may_use_the_namespace_of_the_function_around_it(device, run):
    def f(x):
        xp = pa.namespace(x)
        return pa.callback(lambda y: xp.square(y), x, like=x)

    x = pa.to_device(X, device)
    y = run(f)(x)
    assert type(y) is type(x)
    assert_close(y, X * X)


@each_way
def test_effects_keep_their_order_and_a_gradient_repeats_none(device, run):
    seen = []

    def note(label, x):
        seen.append((label, float(on_host(x))))

    def step(x, _):
        pa.callback(note, "step", x)
        return pa.namespace(x).square(x), None

    def f(x):
        pa.callback(note, "first", x)
        y = pa.remat(lambda x: pa.scan(step, x, length=2)[0])(x)
        pa.cond(y > 0, lambda: pa.callback(note, "yes", y), lambda: pa.callback(note, "no", y))
        return y

    x = pa.to_device(np.array(2, np.float32), device)
    for g in (run(pa.value_and_grad(f)), pa.value_and_grad(run(f))):
        for _ in range(2):
            assert_close(g(x), (16, 32))
            assert seen == [("first", 2), ("step", 2), ("step", 4), ("yes", 16)]
            seen.clear()


@each_way
def test_reading_values_between_two_gradients_changes_neither(device, run):
    def total(slopes):
        pa.callback(lambda values: None, slopes)
        y = pa.namespace(slopes).sum(slopes)
        return pa.while_loop(lambda y: y > 0, lambda y: -y, y, max_steps=2)

    def f(x):
        return run(total)(pa.value_and_grad(lambda x: pa.namespace(x).sum(x**3))(x)[1])

    assert_close(pa.value_and_grad(f)(pa.to_device(X, device))[1], -6 * X)


@each_way
def test_a_callbacks_faults_reach_the_caller(device, run):
    def failing(x):
        raise KeyError("its own")

    x = pa.to_device(X, device)
    with pytest.raises(KeyError, match="its own"):
        run(lambda x: pa.callback(failing, x, like=x))(x)
    with pytest.raises(pa.ArgumentError, match=r"float64\[2, 3\] at 'y'"):
        run(lambda x: pa.callback(lambda x: {"y": np.float64(X)}, x, like={"y": x}))(x)
    with pytest.raises(pa.GradientError, match="a callback has no gradient"):
        run(pa.value_and_grad(lambda x: pa.namespace(x).sum(pa.callback(abs, x, like=x))))(x)


@each_way
def test_an_operation_gives_a_callback_its_gradient(device, run):
    @pa.op
    def cube_root(x):
        return pa.callback(lambda x: np.cbrt(on_host(x)), x, like=x)

    cube_root.gradient(lambda dy, y, x: (dy / (3 * y * y),))

    def f(x):
        return pa.namespace(x).sum(cube_root(x))

    for g in (run(pa.value_and_grad(f)), pa.value_and_grad(run(f))):
        assert_close(g(pa.to_device(X, device))[1], X ** (-2 / 3) / 3)


@each_way
def test_remat_changes_no_gradient(device, run):
    def f(params, x):
        def block(tree):
            return {"y": pa.namespace(*tree).sin(tree[0] * params * scale)}

        for scale in (1.0, 2.0):  # noqa: B007  (the gradient must use each, and not the last)
            x = pa.remat(block)([x])["y"]
        return pa.namespace(x).sum(x)

    w, inner = 0.5, np.sin(X * 0.5)
    slopes = np.cos(2 * inner * w) * 2 * (inner + w * X * np.cos(X * w))
    params, x = pa.to_device((np.array(w, np.float32), X), device)
    for g in (run(pa.value_and_grad(f)), pa.value_and_grad(run(f))):
        assert_close(g(params, x)[1], slopes.sum(), rtol=1e-4)
    each = run(pa.vmap(pa.value_and_grad(f), (None, 0)))(params, x)[1]
    assert_close(each, slopes.sum(1), rtol=1e-4)

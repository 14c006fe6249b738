"""`vjp`, `jvp` and `jacobian`, nested with each other and the rest, against JAX and torch.func."""

import functools
import itertools

import jax
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

RNG = np.random.default_rng(0)
TREE, DIRECTION = (
    {"w": RNG.normal(size=(2, 3)).astype("float32"), "b": [RNG.normal(size=2).astype("float32")]}
    for _ in range(2)
)
X = np.float32([0.3, -0.7])


def layer(tree):
    xp = pa.namespace(tree["w"])
    hidden = xp.tanh(xp.sum(tree["w"] ** 2, axis=1) * tree["b"][0])
    return hidden, {"total": xp.sum(hidden * hidden)}


def grad(f):
    return lambda x: pa.value_and_grad(f)(x)[1]


@functools.cache
def jaxs():
    @jax.jit
    def derivatives(tree, direction):
        y, pullback = jax.vjp(layer, tree)
        return y, pullback(y)[0], jax.jvp(layer, (tree,), (direction,))[1], jax.jacrev(layer)(tree)

    y, *others = pa.to_device(derivatives(TREE, DIRECTION), "numpy")
    return y, *others


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_derivatives_of_trees_are_jaxs(device, run):
    def derivatives(tree, direction):
        y, pullback = pa.vjp(layer, tree)
        return y, pullback(y), pa.jvp(layer, tree, direction)[1], pa.jacobian(layer)(tree)

    found = pa.to_device(run(derivatives)(*pa.to_device((TREE, DIRECTION), device)), "numpy")
    assert_close(jax.tree.map(np.asarray, found), jaxs(), rtol=1e-4, atol=1e-6)


def _stacked(stack, f):
    return lambda x: f(stack([x, x / 2]))


OURS = {
    "grad": lambda f: grad(lambda x: (f(x) ** 2).sum()),
    "jvp": lambda f: lambda x: pa.jvp(f, x, x * x)[1],
    "vjp": lambda f: lambda x: (lambda y, pull: pull(y))(*pa.vjp(f, x)),
    "jacobian": pa.jacobian,
    "vmap": lambda f: lambda x: pa.vmap(f)(pa.namespace(x).stack([x, x / 2])),
    "compile": pa.compile,
    "scan": lambda f: lambda x: pa.scan(lambda c, _: (c / 2, f(c)), x, length=2)[1],
}
TORCHS = {
    "grad": lambda f: torch.func.grad(lambda x: (f(x) ** 2).sum()),
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x * x,))[1],
    "vjp": lambda f: lambda x: (lambda y, pull: pull(y)[0])(*torch.func.vjp(f, x)),
    "jacobian": torch.func.jacrev,
    "vmap": lambda f: _stacked(torch.stack, torch.func.vmap(f)),
    "compile": lambda f: f,
    "scan": lambda f: lambda x: torch.stack([f(x), f(x / 2)]),
}


def _nested(table, order, f):
    return functools.reduce(lambda f, name: table[name](f), order, f)


@pytest.mark.parametrize(
    ("name", "depth"), [("numpy", 3), ("torch:cpu", 2), ("mlx", 2), ("jax:cpu:0", 2)]
)
@pytest.mark.parametrize("outermost", OURS)
def test_they_nest_in_any_order(name, depth, outermost):
    def ours(x):
        return pa.namespace(x).sin(x) * pa.softmax(x)

    for inner in itertools.product(OURS, repeat=depth - 1):
        order = *inner, outermost
        theirs = _nested(TORCHS, order, lambda x: x.sin() * x.softmax(-1))
        found = _nested(OURS, order, ours)(pa.to_device(X, name))
        expected = theirs(torch.tensor(X, dtype=torch.float64))
        np.testing.assert_allclose(
            pa.to_device(found, "numpy"), expected, 1e-3, 1e-6, err_msg=order
        )


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_an_inner_derivative_keeps_what_it_closes_over_apart(device, run):
    def outer(x):
        return x * grad(lambda y: x + y)(x) + pa.jvp(lambda y: x * y, x, x * 0 + 1)[1] * x

    x = pa.to_device(np.array(3, np.float32), device)
    assert_close(run(grad(outer))(x), 1 + 2 * 3.0)
    assert_close(run(lambda x: pa.jvp(outer, x, x * 0 + 1)[1])(x), 1 + 2 * 3.0)


def test_a_tied_array_has_one_derivative_at_its_first_path():
    def f(pair):
        return pair[0] * pair[1]

    assert_close(pa.vjp(f, [X, X])[1](np.ones_like(X)), [2 * X, None])
    assert_close(pa.jvp(f, [X, X], [np.ones_like(X), None])[1], 2 * X)
    assert_close(pa.jacobian(f)([X, X]), [np.diag(2 * X), None])


def test_a_pullback_can_be_called_twice_and_batched(device):
    x = pa.to_device(X, device)
    pullback = pa.vjp(lambda x: x * x, x)[1]
    assert_close([pullback(x), pullback(x + 1)], [2 * X * X, 2 * X * (X + 1)])
    assert_close(
        pa.vmap(pullback)(pa.to_device(np.eye(2, dtype="float32"), device)), np.diag(2 * X)
    )


def test_a_users_rule_holds_in_every_derivative(device):
    @pa.op
    def rounded(x):
        return pa.namespace(x).round(x)

    rounded.gradient(lambda dy, y, x: (dy * x * x,))
    x = pa.to_device(X, device)
    total = lambda x: pa.namespace(x).sum(rounded(x))  # noqa: E731
    assert_close(pa.jvp(rounded, x, x)[1], X**3)
    assert_close(pa.jacobian(grad(total))(x), np.diag(2 * X))
    assert_close(pa.compile(pa.vmap(grad(rounded)))(x), X * X)
    assert_close(grad(lambda x: pa.namespace(x).sum(pa.vmap(rounded)(x)))(x), X * X)
    assert_close(grad(pa.compile(total))(x), X * X)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pa.jvp(layer, TREE, {"w": TREE["w"]}), pa.TreeError, "'b.0'"),
        (lambda: pa.jvp(layer, TREE, {**TREE, "w": X}), pa.ArgumentError, "'w'.*shape"),
        (lambda: pa.vjp(layer, TREE)[1]((X[:1], None)), pa.ArgumentError, "dy at '0'"),
        (lambda: pa.vjp(abs, X)[1](torch.ones(2)), pa.DeviceError, "to_device"),
        (lambda: pa.jacobian(X), pa.ArgumentTypeError, "function"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx"])
def test_a_write_to_the_argument_or_the_result_does_not_reach_the_pullback(device):
    host = np.float32([1, 2])
    x, dy = pa.to_device((host, np.ones(2, np.float32)), device, copy=True)
    y, pullback = pa.vjp(lambda x: pa.namespace(x).exp(x * x), x)
    x[:], y[:] = 0, 0
    assert_close(pullback(dy), 2 * host * np.exp(host * host), rtol=1e-5)


def test_a_real_array_takes_no_complex_number_as_its_direction():
    with pytest.raises(pa.PortarrError, match="is complex but its array is not"):
        pa.jvp(lambda x: x * x, np.array(1.0), 1j)


def test_an_error_names_the_function_that_was_called():
    with pytest.raises(pa.GradientError, match="inside vjp or jacobian has no attribute 'roll'"):
        pa.jacobian(lambda x: x.roll(1))(np.ones(2))

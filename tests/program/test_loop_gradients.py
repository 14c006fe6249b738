"""Derivatives of a `while_loop`, against torch's of the same loop in Python."""

import jax
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

W = np.float32([[0.9, -0.3], [0.4, 0.7]])
STARTS = np.float32([[0.1, 0.2], [5, 5], [0.01, -0.02], [1, 0.5]])
"""They take 7, 0, 9 and 2 steps, of which 9 is the bound."""


def loss(x, w, max_steps=9):
    xp = pa.namespace(x, w)
    y = pa.while_loop(
        lambda y: xp.sum(y * y) < 4, lambda y: y + xp.tanh(y @ w) / 2, x, max_steps=max_steps
    )
    return xp.sum(y * y * y)


def gradient(f):
    return lambda x, w: pa.value_and_grad(lambda both: f(*both))((x, w))[1]


def by_torch(f, x):
    both = torch.tensor(x, dtype=torch.float64), torch.tensor(W, dtype=torch.float64)
    return pa.to_device(torch.autograd.functional.jacobian(f, both), "numpy")


def curved(x, w):
    """A function of the gradient, whose own gradient is of second order."""
    dx, dw = gradient(loss)(x, w)
    return pa.namespace(dx).sum(dx * dx + dw * dw)


def curved_in_torch(x, w):
    dx, dw = torch.autograd.functional.jacobian(loss, (x, w), create_graph=True)
    return torch.sum(dx * dx + dw * dw)


def stacked(f):
    return tuple(map(np.stack, zip(*(by_torch(f, x) for x in STARTS), strict=True)))


def test_the_gradient_follows_the_steps_that_were_taken(device):
    f = pa.compile(gradient(loss))
    for x in STARTS:
        assert_close(f(*pa.to_device((x, W), device)), by_torch(loss, x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("run", [pa.compile, lambda f: f])
def test_second_derivatives_and_batches_nest_in_any_order(run):
    def summed(f):
        return lambda xs, w: pa.namespace(w).sum(pa.vmap(f, (0, None))(xs, w))

    given = STARTS.astype(float), W.astype(float)
    for ours, theirs in ((loss, loss), (curved, curved_in_torch)):
        dxs, dws = stacked(theirs)
        assert_close(run(pa.vmap(gradient(ours), (0, None)))(*given), (dxs, dws), rtol=1e-9)
        assert_close(run(gradient(summed(ours)))(*given), (dxs, dws.sum(0)), rtol=1e-9)
    x, w = torch.tensor(given[0][0]), torch.tensor(given[1])
    hessian = run(pa.jacobian(pa.jacobian(loss)))(given[0][0], given[1])
    assert_close(hessian, torch.autograd.functional.hessian(lambda x: loss(x, w), x), rtol=1e-9)


def test_a_librarys_own_transformations_follow_the_gradient():
    f, expected = pa.compile(curved), by_torch(curved_in_torch, STARTS[0])
    assert_close(jax.grad(f, (0, 1))(STARTS[0], jax.numpy.asarray(W)), expected, rtol=1e-3)
    for vmap, device in ((jax.vmap, "jax"), (torch.vmap, "torch:cpu")):
        found = vmap(pa.compile(gradient(loss)), (0, None))(*pa.to_device((STARTS, W), device))
        assert_close(found, stacked(loss), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_a_large_bound_adds_no_steps(has_kernels):
    steps = []

    def body(y):
        if not has_kernels:
            pa.callback(lambda y: steps.append(None), y)
        return y * y

    def power(x):
        return pa.while_loop(lambda y: y < 100, body, x, max_steps=10**7)

    f = pa.compile(pa.value_and_grad(power))
    assert_close(f(np.array(2.0)), (256.0, 8 * 2.0**7))
    assert len(steps) == 3 * (not has_kernels)
    loops = [x.primitive.name for x in f.program(np.array(2.0)).everywhere() if x.programs]
    assert [name for name in loops if "scan" in name or "loop" in name] == ["counted_scan"] * 2

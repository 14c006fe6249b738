"""Reductions over all pairs, in several spellings: each is right, and stores no array of pairs."""

import numpy as np
import pytest
import torch
from numpy.lib.array_utils import byte_bounds

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.random_programs import check
from portarr_ext.lowering import outer, steps

N, M = 523, 517
X, Y = (np.random.default_rng(n).standard_normal((n, 3), np.float32) for n in (N, M))


def squared(xp, x, y):
    return xp.sum((x[:, None] - y) ** 2, axis=-1)


def forces(xp, x, y):
    apart = y[None] - x[:, None]
    return xp.sum(apart * (xp.sum(apart * apart, axis=2, keepdims=True) + 0.1) ** -1.5, axis=1)


def energy_with_masks(xp, x, y):
    i, itself = xp.arange(N), xp.eye(N, dtype=x.dtype)
    distances = xp.linalg.vector_norm(x[:, None] - x + itself[..., None], axis=-1)
    return xp.sum(xp.where(i[:, None] < i, 1 / (distances + 1), 0)) / N


def vortices(xp, x, y):
    apart = x[:, None] - y
    swirl = xp.stack([-apart[..., 1], apart[..., 0]], axis=-1)
    return xp.mean(swirl / (apart[..., 2:] ** 2 + 1), axis=0)


def nearest(xp, x, y):
    distances = squared(xp, x, y)
    return xp.min(distances, axis=1) + xp.mean(xp.min(distances, axis=0))


def density_by_products(xp, x, y):
    distances = xp.sum(x * x, axis=1)[:, None] - 2 * x @ y.T + xp.sum(y * y, axis=1)
    return xp.exp(-distances) @ y


def mean_shift(xp, x, y):
    scores = -squared(xp, x, y)
    shifted = xp.sum(pa.softmax(scores, axis=1)[..., None] * y, axis=1)
    return shifted + xp.mean(pa.logsumexp(scores, axis=0))


def row_by_row(xp, x, y):
    def mean_wave(point):
        xp = pa.namespace(point)
        return xp.mean(xp.sin(xp.sum(xp.abs(y - point), axis=1)))

    return pa.vmap(mean_wave)(x)


@pytest.fixture
def written(monkeypatch):
    """The size of each buffer that a region writes."""
    sizes, valid = [], steps.check

    def noting(loops, reads, writes, terms, stores):
        sizes.extend(y.source.count for y in writes)
        valid(loops, reads, writes, terms, stores)

    monkeypatch.setattr(steps, "check", noting)
    return sizes


def loss_of(f):
    def loss(points):
        xp = pa.namespace(*points)
        return xp.mean(f(xp, *points) ** 2)

    return loss


def by_torch(loss):
    points = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (X, Y)]
    value = loss(points)
    gradients = torch.autograd.grad(value, points, materialize_grads=True)
    return [x.detach().float().numpy() for x in (value, *gradients)]


def assert_as_torch(loss, value, gradients):
    for found, expected in zip([value, *gradients], by_torch(loss), strict=True):
        assert_close(found, expected, rtol=0, atol=2e-5 * float(np.abs(expected).max()) + 1e-30)


@pytest.mark.parametrize(
    "f", [forces, energy_with_masks, vortices, nearest, density_by_products, mean_shift, row_by_row]
)
def test_values_and_gradients_store_no_pairs(f, written):
    found = pa.compile(pa.value_and_grad(loss_of(f)))([X, Y])
    assert 0 < max(written) < 10 * N
    assert_as_torch(loss_of(f), *found)


def test_a_gradient_from_outside_keeps_no_pairs(written):
    found = pa.value_and_grad(pa.compile(loss_of(forces)))([X, Y])
    assert 0 < max(written) < 10 * N
    assert_as_torch(loss_of(forces), *found)


def test_the_gradient_of_a_loop_keeps_no_pairs(written):
    def moved(xp, x, y):
        return pa.scan(lambda x, _: (x + forces(pa.namespace(x), x, y) / M, None), x, length=2)[0]

    def unrolled(xp, x, y):
        x = x + forces(xp, x, y) / M
        return x + forces(xp, x, y) / M

    found = pa.compile(pa.value_and_grad(loss_of(moved)))([X, Y])
    assert 0 < max(written) < 10 * N
    assert_as_torch(loss_of(unrolled), *found)


@pytest.mark.parametrize("n", [200, 2000])
def test_broadcasts_and_masks_are_not_folded_into_dense_constants(n):
    row = np.arange(n, dtype=np.float32)
    repeated = np.broadcast_to(row % 3, (n, n))

    def f(x):
        xp = pa.namespace(x)
        rows = xp.reshape(xp.broadcast_to(xp.asarray(row), (n, n)), (-1, 2 * n))
        masks = xp.eye(n, dtype=x.dtype) + xp.tril(xp.ones((n, n), dtype=x.dtype))
        return xp.max(rows * x[0], axis=0)[:n] + xp.sum(masks * x * repeated, axis=1)

    x, compiled = np.ones(n, np.float32), pa.compile(f)
    np.testing.assert_array_equal(compiled(x), f(x))
    programs = [program := compiled.program(x), *(y for x in program.nodes for y in x.programs)]
    constants = [array for program in programs for array in program.constants.values()]
    assert 0 < max(np.diff(byte_bounds(array)).item() for array in constants) <= 8 * n


def test_the_nearest_point(written):
    found = pa.compile(lambda x, y: (xp := pa.namespace(x)).argmin(squared(xp, x, y), axis=1))(X, Y)
    assert max(written) == N
    np.testing.assert_array_equal(found, squared(np, X, Y).argmin(1))


def test_a_loop_computes_a_cheap_array_again(written):
    def f(x):
        xp = pa.namespace(x)
        others = 1 - xp.eye(N, dtype=x.dtype)

        def step(x, _):
            return x + xp.mean(others / (1 + squared(xp, x, x)), axis=1, keepdims=True), None

        return pa.scan(step, x, length=3)[0]

    found = pa.compile(f)(X)
    assert max(written) == X.size
    assert_close(found, f(X.astype(float)).astype(np.float32), atol=1e-5)


def test_a_costly_array_that_is_read_again_and_again_is_stored(written):
    def f(x, y):
        xp = pa.namespace(x)
        weights, u = xp.exp(-squared(xp, x, y)), x[:, 0] ** 2
        for _ in range(6):
            u = 1 / xp.sum(weights * (1 / xp.sum(weights * u[:, None], axis=0)), axis=1)
        return u

    found = pa.compile(f)(X, Y)
    assert N * M in written
    assert_close(found, f(X.astype(float), Y.astype(float)).astype(np.float32), rtol=1e-4)


@pytest.mark.parametrize("taken", [False, True])
def test_what_a_branch_stores_is_there_after_it(taken):
    def f(x, y, taken):
        xp = pa.namespace(x)
        apart = x[:, None] - y
        wide = xp.concat([y] * 4, axis=1)
        inside = pa.cond(taken, lambda: apart[..., 0] @ wide, lambda: xp.concat([x] * 4, axis=1))
        return inside + apart[..., 0] @ wide + xp.sum(apart[::-1], axis=(1, 2))[:, None]

    expected = f(X.astype(float), Y.astype(float), np.array(taken)).astype(np.float32)
    assert_close(pa.compile(f)(X, Y, np.array(taken)), expected, atol=1e-2)


@pytest.mark.parametrize("turns", [0, 2])
def test_a_slice_that_a_loop_stores_is_there_after_it(turns):
    def f(x, y, turns):
        xp = pa.namespace(x)
        apart, wide = x[:, None] - y, xp.concat([y] * 4, axis=1) / M
        first = apart[..., 0]

        def step(carry):
            return carry[0] - 1, xp.tanh(apart[..., 0] @ (wide + carry[1][0] / M))

        _, inside = pa.while_loop(lambda c: c[0] > 0, step, (turns, xp.concat([x] * 4, axis=1)))
        return inside + xp.mean(first, axis=1, keepdims=True)

    expected = f(X.astype(float), Y.astype(float), np.array(turns)).astype(np.float32)
    assert_close(pa.compile(f)(X, Y, np.array(turns)), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_in_which_nearly_every_array_is_outer(seed, monkeypatch):
    monkeypatch.setattr(outer, "SMALLEST", 2)
    monkeypatch.setattr(outer, "GROWTH", 1)
    assert not check.failure(seed, pa.Device("numpy"))

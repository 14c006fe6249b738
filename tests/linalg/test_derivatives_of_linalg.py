"""First and second derivatives against finite differences, and under each library's transforms."""

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import linalg
from portarr_conformance import assert_close

STEP = 1e-5


def normal(*shape, field=float, seed=0):
    real, imaginary = np.random.default_rng([seed, *shape]).normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if field is complex else real)


def adjoint(a):
    return pa.namespace(a).conj(a.mT)


def with_spectrum(values, field=float):
    q = np.linalg.qr(normal(len(values), len(values), field=field)).Q
    return q * values @ adjoint(q)


def inner(xs, ys):
    xp = pa.namespace(*xs, *ys)
    return sum(xp.sum(xp.real(xp.conj(x) * y)) for x, y in zip(xs, ys, strict=True))


def check(f, arrays, device="numpy", wrap=lambda f: f, tolerance=1e-6):
    """Hold the first two derivatives along one direction to central differences on NumPy."""

    def loss(xs):
        xp = pa.namespace(*xs)
        return sum(xp.sum(xp.real(xp.sin(0.3 * y + 0.2))) for y in pa.leaves(f(*xs)))

    def slope(xs, steps):
        return inner(pa.value_and_grad(loss)(xs)[1], steps)

    steps = [normal(*x.shape, field=type(x.item(0)), seed=1) for x in arrays]
    after, before = (
        [np.asarray(x + h * step) for x, step in zip(arrays, steps, strict=True)]
        for h in (STEP, -STEP)
    )
    expected = loss(after) - loss(before), slope(after, steps) - slope(before, steps)
    moved = pa.to_device((arrays, steps), device, dtype="float32" if device == "mlx" else None)
    first, grads = wrap(pa.value_and_grad(slope))(*moved)
    found = first, inner(grads, moved[1])
    assert_close(found, [y / (2 * STEP) for y in expected], rtol=tolerance, atol=tolerance)


def cases(field):
    def matrix(*shape):
        return normal(*shape, field=field)

    a, b = matrix(2, 3, 3) / 3 + 2 * np.eye(3), matrix(2, 1, 3, 2)
    flags = {"lower": True, "transpose": True, "unit_diagonal": True}
    return {
        "solve_triangular": (linalg.solve_triangular, [a, b]),
        "unit triangle": (lambda a, b: linalg.solve_triangular(a, b, **flags), [a, b]),
        "cho_solve": (linalg.cho_solve, [a, b]),
        "cholesky": (lambda a: linalg.cholesky(a @ adjoint(a), check=False), [a]),
        "tall lu": (linalg.lu, [matrix(5, 3)]),
        "wide lu": (linalg.lu, [matrix(2, 3, 5)]),
        "singular lu": (linalg.lu, [np.array([[1, 2], [2, 4]], field)]),
        "tall lstsq": (linalg.lstsq, [matrix(5, 3), matrix(2, 5, 2)]),
        "lstsq of equal values": (linalg.lstsq, [np.eye(3, 4, dtype=field), b]),
        "deficient lstsq": (
            lambda u, v: linalg.lstsq(u @ v, u[:, 0] ** 2),
            [a[0, :, :2], b[0, 0].T],
        ),
        "expm": (linalg.expm, [a * [[[0]], [[0.5]]]]),
        "squared expm": (lambda a: linalg.expm(30 * (a - adjoint(a))) / 30, [a]),
        "eigh_apply": (powered, [with_spectrum([1, 1, 2, 2], field), np.array(0.7)]),
    }


def powered(a, power):
    return linalg.eigh_apply(lambda w: w**power, a)


@pytest.mark.parametrize("name", cases(float))
@pytest.mark.parametrize(
    ("device", "field"), [("numpy", complex), ("torch", complex), ("mlx", float)]
)
def test_two_derivatives(device, field, name):
    check(*cases(field)[name], device, tolerance=3e-3 if device == "mlx" else 1e-5)


@pytest.mark.parametrize("name", ["cholesky", "singular lu", "squared expm"])
def test_two_compiled_derivatives(name):
    check(*cases(float)[name], "mlx", pa.compile, tolerance=3e-3)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("log", [1, 2, 3, 4]),
        ("log", [1, 1, 1, 1]),
        ("log", [1, 1 + 1e-9, 1 + 1e-6, 1 + 1e-3]),
        ("exp", [0, 0, 0, 0]),
        ("exp", [1e-9, 2e-9, 0, -1e-9]),
        ("sin", [0, 0, 1, -1]),
        ("cos", [1, -1, 1 + 2 * np.pi, 1 + 4 * np.pi]),
        ("abs", [-1, -0.5, 1, 1]),
        ("sign", [-1, -0.5, 1, 1]),
    ],
)
def test_eigh_apply_at_close_eigenvalues(name, values):
    check(lambda a: linalg.eigh_apply(getattr(pa.namespace(a), name), a), [with_spectrum(values)])


def test_eigh_apply_tells_small_eigenvalues_apart():
    values = np.float64([1e-12, 3e-12, 1])
    grad = pa.value_and_grad(lambda a: linalg.eigh_apply(np.log, a)[0, 1])(np.diag(values))[1]
    assert_close(2 * grad[0, 1], np.log(3) / 2e-12)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_eigh_apply_has_no_third_derivative_and_keeps_its_value_without_a_first():
    def derivative(f):
        return lambda a: pa.value_and_grad(f)(a)[1][0, 1]

    third = derivative(derivative(derivative(lambda a: linalg.eigh_apply(np.exp, a)[0, 1])))
    assert np.isnan(third(np.eye(2)))
    root = pa.vmap(lambda a: linalg.eigh_apply(pa.namespace(a).sqrt, a))
    assert_close(root(np.diag([0.0, 4.0])[None])[0], np.diag([0, 2]))


@pytest.mark.parametrize("device", ["numpy", "torch", "jax", "mlx"])
def test_a_retry_with_jitter_has_the_gradient_of_the_retry(device):
    def retried(a):
        xp, first = pa.namespace(a), linalg.cholesky(a, check=False)
        second = linalg.cholesky(a + 4 * xp.eye(2, dtype=a.dtype))
        return xp.sum(xp.where(xp.isnan(first), second, first) ** 2)

    a = pa.to_device(np.float32([[[1, 0], [0, 0]], [[2, 1], [1, 2]]]), device)
    gradient = pa.value_and_grad(retried)
    found = (jax.jit(gradient) if device == "jax" else gradient)(a)
    assert_close(found, (13, np.stack([np.eye(2)] * 2)))


def total(a):
    xp = pa.namespace(a)
    gram = a @ xp.matrix_transpose(a)
    parts = linalg.cho_solve(linalg.cholesky(gram), a), linalg.lstsq(a, gram), linalg.lu(a)[2]
    return xp.sum(sum(parts) + linalg.expm(3 * a) / 100 + linalg.eigh_apply(xp.log, gram))


BATCH = np.float32([2 * np.eye(2), [[1, 2], [1.5, -1]]])
EXPECTED = pa.vmap(pa.value_and_grad(total))(np.float64(BATCH))
LIBRARIES = {
    "torch": lambda a: torch.vmap(torch.func.grad_and_value(total))(a)[::-1],
    "jax": jax.jit(jax.vmap(jax.value_and_grad(total))),
    "mlx": lambda a: [*map(mx.stack, zip(*map(mx.value_and_grad(total), a), strict=True))],
}


@pytest.mark.parametrize("device", LIBRARIES)
def test_under_a_librarys_own_transformations(device):
    assert_close(LIBRARIES[device](pa.to_device(BATCH, device)), EXPECTED, rtol=1e-4, atol=1e-4)


def test_what_has_no_answer_is_nan_where_values_are_hidden():
    def failing(a):
        return linalg.cholesky(a), linalg.solve_triangular(a, a)

    batch = np.float32([np.eye(2), [[1, 0], [0, 0]]])
    expected = (np.stack([np.eye(2), np.full((2, 2), np.nan)]),) * 2
    assert_close(jax.jit(failing)(batch), expected)
    assert_close(torch.vmap(failing)(torch.tensor(batch)), expected)
    assert np.isnan(jax.jit(jax.grad(lambda a: linalg.cholesky(a).sum()))(batch)[1]).all()
    assert_close(mx.vmap(failing)(mx.array(batch)), expected)

"""The kernels for small matrices: against SciPy, and against uncompiled calls where they fail."""

import numpy as np
import pytest
import scipy.linalg

import portarr as pa
from portarr import linalg
from portarr_conformance import assert_close
from portarr_ext.host.runtime import cores

DEVICES = pytest.mark.parametrize("device", ["numpy", "torch:cpu"])


def _everything(a, gram, b):
    return (
        *(linalg.solve(a, b), linalg.inv(a), linalg.det(a), *linalg.slogdet(a), *linalg.lu(b)),
        linalg.cholesky(gram),
        linalg.solve_triangular(gram, b),
        linalg.solve_triangular(a / 9, b, lower=True, unit_diagonal=True, transpose=True),
        *linalg.qr(b),
    )


def _by_scipy(a, gram, b):
    a, gram, b = (x.astype(np.float64) for x in (a, gram, b))
    solve = np.vectorize(scipy.linalg.solve_triangular, signature="(n,n),(n,k)->(n,k)")
    return (
        *(np.linalg.solve(a, b), np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a)),
        *scipy.linalg.lu(b),
        np.linalg.cholesky(gram),
        solve(gram, b),
        np.linalg.solve(np.triu(a.mT / 9, 1) + np.eye(a.shape[-1]), b),
        *np.linalg.qr(b),
    )


def _operands(batch, size, sides, dtype="float64"):
    rng = np.random.default_rng(size)
    a, b = rng.normal(size=(*batch, size, size)), rng.normal(size=(*batch, size, sides))
    return [x.astype(dtype) for x in (a, a @ a.mT + np.eye(size), b)]


def _is_all_kernels(f, *args):
    program = f.program(*args)
    names = [node.primitive.name for node in program.everywhere()]
    return len(program.nodes) == 1 and names[0] == "host_kernels" and "library_call" not in names


@pytest.mark.parametrize(
    ("batch", "size", "sides", "dtype"),
    [
        *(((), 1, 1, "float64"), ((3,), 2, 5, "float32"), ((2, 3), 3, 2, "float64")),
        *(((), 5, 7, "float64"), ((2,), 19, 33, "float32"), ((), 64, 11, "float64")),
    ],
)
def test_kernels_agree_with_scipy(batch, size, sides, dtype, monkeypatch):
    a, gram, b = _operands(batch, size, sides, dtype)
    expected, f = _by_scipy(a, gram, b), pa.compile(_everything)
    monkeypatch.setattr("portarr_ext.host.rules.linalg._redo", lambda *_: pytest.fail("doubted"))
    unread = np.where(np.tri(size, dtype=bool), gram, np.nan)
    assert_close(pa.compile(linalg.cholesky)(unread), f(a, gram, b)[8], rtol=0, atol=0)
    strided = np.asfortranarray(a), gram[..., ::-1].copy()[..., ::-1], b.repeat(2, -1)[..., ::2]
    for args in ((a, gram, b), strided):
        for y, wanted in zip(f(*args), expected, strict=True):
            limit = (1e-6 if dtype == "float32" else 1e-11) * np.abs(wanted).max()
            np.testing.assert_allclose(y, wanted, 0, limit)
    assert _is_all_kernels(f, a, gram, b)


def test_kernels_suit_any_cpu(tiles):
    a, _, b = _operands((2,), 9, 21)
    assert_close(pa.compile(linalg.solve)(a, b), np.linalg.solve(a, b), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(("batch", "sides"), [((3001,), 7), ((), 20_001)])
def test_results_do_not_depend_on_the_number_of_threads(batch, sides, monkeypatch):
    (a, _, b), found = _operands(batch, 5, sides), []
    b[..., 0, -1].flat[:1] = np.nan
    for count in (1, 3):
        monkeypatch.setattr(cores, "count", lambda count=count: count)
        monkeypatch.setattr(cores, "allowed", lambda count=count: count)
        found.append(pa.compile(lambda a, b: linalg.solve(a, b))(a, b))
    np.testing.assert_array_equal(*found)
    np.testing.assert_allclose(found[0], np.linalg.solve(a, b), 1e-8, 1e-8)


def _outcome(f, x):
    try:
        with np.errstate(all="ignore"):
            return pa.to_device(pa.leaves([f(x)]), "numpy")
    except (np.linalg.LinAlgError, RuntimeError) as error:
        return type(error), str(error)


@DEVICES
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "f",
    [
        *(linalg.det, linalg.slogdet, linalg.lu, linalg.qr, linalg.cholesky),
        lambda a: linalg.solve(a, a.mT),
        lambda a: linalg.cholesky(a, check=False),
        lambda a: linalg.solve_triangular(a, a[..., :1]),
    ],
)
def test_failures_are_those_of_uncompiled_calls(f, dtype, device):
    rng, compiled = np.random.default_rng(0), pa.compile(f)
    thin = rng.integers(-4, 5, (12, 3, 2))
    awkward = [*(thin @ thin.mT), *(thin @ thin[::-1].mT), np.zeros((3, 3)), -np.eye(3)]
    awkward += [*rng.integers(-1, 2, (40, 3, 3))]
    for odd in (np.nan, np.inf):
        awkward += [np.where(np.arange(9).reshape(3, 3) == i, odd, 2 * np.eye(3)) for i in range(9)]
    for a in awkward:
        x = pa.to_device(np.stack([np.eye(3) + 1, a]).astype(dtype), device)
        found, expected = _outcome(compiled, x), _outcome(f, x)
        if type(expected) is tuple:
            assert found == expected
        else:
            assert_close(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-200, 1e-30, 1e30, 1e200])
def test_a_determinant_does_not_overflow_on_the_way(scale):
    a = np.diag([scale] * 6 + [-1 / scale] * 6) @ (np.eye(12) + np.tri(12, k=-1) * (scale > 1))
    assert_close(pa.compile(linalg.det)(a), np.array(1.0), rtol=1e-11, atol=0)
    sign, logarithm = pa.compile(linalg.slogdet)(np.eye(12) * scale)
    assert sign == 1 and logarithm == pytest.approx(12 * np.log(scale), rel=1e-14)


@DEVICES
def test_a_loop_and_its_gradient_are_all_kernels(device):
    import torch

    def step(xp, c, a):
        gram = a @ a.mT + c @ c.mT
        new = xp.linalg.solve(gram, c) + xp.linalg.cholesky(gram) / 4
        return new, xp.linalg.slogdet(gram)[1] + xp.linalg.det(new)

    def loss(c, xs):
        xp = pa.namespace(c)
        return xp.sum(pa.scan(lambda c, a: step(xp, c, a), c, xs)[1])

    xs, grams, _ = _operands((6,), 3, 1)
    c = start = torch.tensor(grams[0], requires_grad=True)
    total = 0
    for a in torch.tensor(xs):
        c, term = step(torch, c, a)
        total = total + term
    expected = [total.detach(), *torch.autograd.grad(total, start)]
    f, args = pa.compile(pa.value_and_grad(loss)), pa.to_device((grams[0], xs), device)
    assert_close([*f(*args)], pa.to_device(expected, device), rtol=1e-10, atol=1e-10)
    assert _is_all_kernels(f, *args)


@pytest.mark.parametrize("shape", [(150, 150), (40, 170), (170, 40), (300, 3, 3)])
def test_numpy_takes_the_kernels_for_large_lu_and_triangles(shape):
    a = np.random.default_rng(0).normal(size=shape)
    assert_close([*linalg.lu(a)], [*scipy.linalg.lu(a)], rtol=1e-10, atol=1e-10)
    a[..., 1] = 0
    p, lower, upper = linalg.lu(a)
    assert_close(p @ lower @ upper, a, rtol=1e-10, atol=1e-10)
    triangle = np.tril(a @ a.mT) + 99 * np.eye(shape[-2])
    x = linalg.solve_triangular(triangle, a, lower=True)
    assert_close(triangle @ x, a, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("steps", [3, 40])
def test_a_loop_goes_on_after_a_doubtful_matrix_and_stops_at_a_singular_one(steps):
    def f(xs):
        def step(c, a):
            return c / 2 + linalg.solve(2 * a, c + 1) + linalg.eigh(a)[1], ()

        return pa.scan(step, xs[0], xs)

    xs, compiled = _operands((steps,), 2, 1)[1], pa.compile(f)
    xs[1] = [[1e12, 1e12], [1e12, 1e12 + 1]]
    assert_close(compiled(xs)[0], f(xs)[0], rtol=1e-9, atol=1e-9)
    xs[2] = 1
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        compiled(xs)

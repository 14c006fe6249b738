"""First and second derivatives against mpmath's, on the tape and under libraries' own autodiff."""

import functools

import jax
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import torch

import portarr as pa
from benchmarks.special_accuracy import CASES

EXACT = {case.name: case.exact for case in CASES} | {
    "erfinv": mp.erfinv,
    "erfcinv": lambda y: mp.erfinv(1 - y),
    "ndtri": lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1),
    "polygamma": functools.partial(mp.psi, 1),
}
# Each has the places where its formula changes, and those where a branch not taken overflows.
GAMMAS = [1e-9, 0.5, 1, 2, 8, 100, -0.5, -20.3]
TAILS = [0, 1e-9, 1, -1, 3, -3, 20, -20]
BESSELS = [1e-9, 0.9, 1, -2, 29, 31, -31, 600]
PAIRS = [(0.5, 0.5), (1, 1), (2, 30), (8, 0.01), (1e6, 2), (0.01, 3), (300, 200), (5, 0.1)]
GROUPS = {
    "gammaln gamma digamma polygamma": GAMMAS,
    "erf erfc ndtr expit log_expit": TAILS,
    "erfcx": [*TAILS[:5], -20, 35, 1e6],
    "log_ndtr": [*TAILS[:5], -20, 35, -1e6],
    "erfinv erfcinv ndtri logit entr": [1e-12, 0.01, 0.25, 0.4, 0.5, 0.75, 0.9, 1 - 1e-9],
    "i0 i1": [0, *BESSELS[1:]],
    "i0e i1e": [*BESSELS[:-1], 1e9],
    "betaln beta": [*PAIRS[:-1], (-2.3, 0.7)],
    "xlogy xlog1py": [*PAIRS[:-1], (0, 2)],
    "rel_entr": PAIRS,
}
POINTS = {name: points for names, points in GROUPS.items() for name in names.split()}


def slopes(f):
    return lambda *args: pa.value_and_grad(lambda xs: pa.namespace(*xs).sum(f(*xs)))(args)[1]


@pytest.mark.parametrize("name", POINTS)
def test_two_orders_of_derivatives(name):
    f = getattr(pa.special, name)
    f = functools.partial(f, 1) if name == "polygamma" else f
    points = np.array(POINTS[name], float).reshape(8, -1)

    @pa.compile
    def derivatives(*args):
        second = [slopes(lambda *xs, i=i: slopes(f)(*xs)[i])(*args) for i in range(len(args))]
        return slopes(f)(*args), second

    def exact(*wanted):
        orders = [wanted.count(i) for i in range(points.shape[1])]
        with mp.workdps(200 if name in ("erf", "erfc", "ndtr") else 30):
            return [float(mp.diff(EXACT[name], point.tolist(), orders)) for point in points]

    first, second = derivatives(*points.T.copy())
    for i in range(points.shape[1]):
        np.testing.assert_allclose(first[i], exact(i), rtol=1e-12, atol=1e-300)
        for j in range(points.shape[1]):
            rtol = 1e-9 if "beta" in name else 1e-11
            expected = np.array(exact(i, j))
            atol = 1e-15 * np.minimum(abs(first[i]), 1)  # which counts beside a zero
            assert np.all(abs(second[i][j] - expected) <= rtol * abs(expected) + atol), (i, j)


def test_gradients_are_finite_at_infinity_and_where_a_factor_is_zero():
    ends = np.array([-np.inf, np.inf])
    for name in ("erf", "ndtr", "i0e"):
        first = slopes(getattr(pa.special, name))
        assert first(ends)[0].tolist() == [0, 0]
        assert slopes(lambda x, first=first: first(x)[0])(ends)[0].tolist() == [0, 0]
    for f in (pa.special.xlogy, pa.special.rel_entr):
        assert slopes(functools.partial(f, np.zeros(2)))(np.array([0.0, 2.0]))[0].tolist() == [0, 0]


def test_jax_and_torch_take_the_slopes_in_forward_mode_too():
    x = np.array([2.0, 9.0], np.float32)  # at which a branch not taken has a pole
    expected = np.diag(scipy.special.polygamma(1, x))

    def total(x):
        return pa.special.gammaln(x).sum()

    np.testing.assert_allclose(jax.jit(jax.hessian(total))(x), expected, rtol=1e-6)
    for inner in (torch.func.jacrev, torch.func.jacfwd):
        found = torch.func.jacfwd(inner(total))(torch.tensor(x))
        np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_torch_compile_takes_a_function_and_its_slope_in_one_graph():
    x = torch.tensor([2.0, 9.0], requires_grad=True)
    compiled = torch.compile(lambda x: pa.special.polygamma(1, x), backend="eager", fullgraph=True)
    compiled(x).sum().backward()
    np.testing.assert_allclose(x.grad, scipy.special.polygamma(2, [2, 9]), rtol=1e-6)


def test_a_constant_with_an_infinite_slope_does_not_spoil_forward_mode():
    labels, y = jax.numpy.array([0.0, 1.0]), jax.numpy.array([0.5, 0.5])
    found = jax.jit(jax.jacfwd(lambda y: pa.special.rel_entr(labels, y).sum()))(y)
    assert found.tolist() == [0, -2]
    found = torch.func.jacfwd(lambda y: pa.special.rel_entr(torch.tensor([0.0, 1.0]), y).sum())
    assert found(torch.full((2,), 0.5)).tolist() == [0, -2]

"""The rules that stand for the gradients of formulas, against mpmath to second order."""

import mpmath
import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

INF = np.inf


def softplus(x):
    return mpmath.log1p(mpmath.exp(x))


def logaddexp(a, b):
    return pa.namespace(a, b).logaddexp(a, b)


FORMULAS = {
    "sigmoid": (pa.sigmoid, mpmath.sigmoid, 4),
    "log_sigmoid": (pa.log_sigmoid, lambda x: -softplus(-x), 5),
    "softplus": (pa.softplus, softplus, 5),
    "silu": (pa.silu, lambda x: x * mpmath.sigmoid(x), 6),
    "mish": (pa.mish, lambda x: x * mpmath.tanh(softplus(x)), 11),
    "logaddexp": (lambda x: logaddexp(x, 0.5), lambda x: softplus(x - 0.5), 5),
    "logaddexp, turned": (lambda x: logaddexp(0.5, x), lambda x: softplus(x - 0.5), 5),
    "binary_cross_entropy": (
        lambda x: pa.binary_cross_entropy(x, pa.namespace(x).ones_like(x), reduction="none"),
        lambda x: softplus(-x),
        7,
    ),
}


def total(f):
    return pa.value_and_grad(lambda x: pa.namespace(x).sum(f(x)))


def slope(f):
    return lambda x: total(f)(x)[1]


@pytest.mark.parametrize("name", FORMULAS)
def test_a_rule_is_short_and_right_to_second_order(name):
    (f, exact, most), x = FORMULAS[name], np.array([-800, -40, -1.5, 0, 0.5, 2, 40, 800])
    for order, derivative in enumerate([slope(f), slope(slope(f))], 1):
        with mpmath.workdps(60):
            expected = [float(mpmath.diff(exact, at, order)) for at in x]
        for run in (derivative, pa.compile(derivative)):
            assert_close(run(x), np.array(expected), rtol=1e-12, atol=1e-50)

    def work(g):
        return sum(x.primitive.elementwise for x in pa.compile(g).program(x).everywhere())

    assert work(total(f)) - work(f) <= most


@np.errstate(invalid="ignore")  # of the sum over both infinities
def test_logaddexp_has_finite_derivatives_at_infinities():
    pairs = np.array([[-INF, -INF], [INF, INF], [-INF, 1], [INF, 1], [INF, -INF], [1e30, 1e30]])
    gradient = slope(lambda x: logaddexp(x[:, 0], x[:, 1]))
    assert_close(gradient(pairs), [[0, 1], [0, 1], [0, 1], [1, 0], [1, 0], [0.5, 0.5]])
    second = slope(lambda x: gradient(x)[:, 0])(pairs)
    assert_close(second, [*[[0, 0]] * 5, [0.25, -0.25]])
    assert np.isnan(gradient(np.array([[np.nan, 1], [-INF, np.nan]]))).all()

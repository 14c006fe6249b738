"""The draws that have parameters, against SciPy. The keys are fixed, so no test fails by chance."""

import collections
import itertools
import math

import jax
import numpy as np
import pytest
import torch
from scipy import special, stats

import portarr as pa
from portarr import random
from portarr.random import series
from portarr.random.threefry import threefry
from portarr_conformance import assert_close

KEY, COUNT, UNLIKELY = random.key(3), 50_000, 1e-4
EXACTLY = {"rtol": 0, "atol": 0, "check_dtype": True}
JITTER = np.random.default_rng(0).random(COUNT)


def check_fit(x, distribution, least=-math.inf, most=math.inf):
    """Kolmogorov and Smirnov's test. Numbers beyond the bounds are rounded, so are spread again."""
    assert not np.isnan(x).any()
    levels, (low, high) = distribution.cdf(x.astype(float)), distribution.cdf([least, most])
    levels = np.where(x < least, JITTER * low, np.where(x > most, 1 - JITTER * (1 - high), levels))
    assert stats.kstest(levels, "uniform").pvalue > UNLIKELY


def test_exponential_is_jaxs():
    x = random.exponential(KEY, COUNT)
    check_fit(x, stats.expon())
    assert_close(x, jax.random.exponential(jax.random.key(3), (COUNT,)), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("a", "order", "error"), [(5, 12, 1e-8), (7, 20, 2e-12), (50, 12, 1e-13), (1e4, 12, 1e-13)]
)
def test_the_series_is_the_gamma_quantile(a, order, error):
    z = np.linspace(-5.4, 5.4, 109)
    x = a * np.exp(series.log_gamma_quantile(z, a**-0.5, order))
    assert_close(special.gammainc(a, x), special.ndtr(z), rtol=0, atol=error)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("a", [1e-3, 0.05, 0.7, 1, 3.3, 40, 1e6])
def test_gamma(a, dtype):
    x = random.gamma(KEY, COUNT, a=a, dtype=dtype)
    assert x.dtype == dtype
    check_fit(x, stats.gamma(a), 10 * np.finfo(dtype).tiny.item())


@pytest.mark.parametrize(
    ("a", "b"), [(1e-3, 2e-3), (0.5, 0.5), (0.02, 9), (2, 5), (1, 1e6), (1e6, 3e5), (1e-37, 3e-37)]
)
def test_beta(a, b):
    check_fit(random.beta(KEY, COUNT, a=a, b=b), stats.beta(a, b), 1e-37, 1 - 2**-14)


@pytest.mark.parametrize("df", [0.02, 1, 4.5, 1e6])
def test_student_t(df):
    check_fit(random.student_t(KEY, COUNT, df=df), stats.t(df), -1e30, 1e30)


@pytest.mark.parametrize("scale", [1e-30, 1e-3, 1, 1e5])
def test_dirichlet(scale):
    alpha = np.array([0.5, 1, 3]) * scale
    x = random.dirichlet(KEY, COUNT, alpha=alpha)
    assert_close(x.sum(-1), np.ones(COUNT))
    for share, a in zip(x.T, alpha, strict=True):
        check_fit(share, stats.beta(a, alpha.sum() - a), 1e-37, 1 - 2**-14)


def test_multivariate_normal_takes_a_batch_of_parameters():
    mean, cov = np.array([[1, -2], [0, 5]]), np.array([[[4, -1.9], [-1.9, 1]], [[1, 2], [2, 9]]])
    x = random.multivariate_normal(KEY, (COUNT, 2), mean=mean, cov=cov)
    for i in range(2):
        away = x[:, i] - mean[i]
        check_fit((away @ np.linalg.inv(cov[i]) * away).sum(-1), stats.chi2(2))
        assert_close(np.cov(x[:, i].T), cov[i], rtol=0.03)
    shared = random.multivariate_normal(KEY, (COUNT, 2), mean=mean, cov=cov[1])
    assert_close(shared[:, 1], x[:, 1], atol=1e-5)


# Counts

COUNTS = [
    *[stats.poisson(rate) for rate in (1e-3, 0.9, 12.5, 23.99, 24, 100.3, 1e5, 1e9 + 33.5)],
    *[stats.binom(n, p) for n, p in [(1, 0.3), (7, 0.9), (47, 0.5), (48, 0.5), (1000, 0.975)]],
    *[stats.binom(n, p) for n, p in [(10**9, 2e-8), (10**9, 1 - 3e-8), (10**9 + 7, 0.3)]],
    stats.binom(2**31 - 1, 0.5),
]


def counted(distribution, form=lambda x: x):
    args = [*map(form, distribution.args)]
    if len(args) == 1:
        return random.poisson(KEY, COUNT, rate=args[0])
    return random.binomial(KEY, COUNT, n=args[0], p=args[1])


@pytest.mark.parametrize("distribution", COUNTS, ids=lambda x: str(x.args))
def test_counts(distribution):
    x = counted(distribution)
    assert_close(counted(distribution, np.array), x, **EXACTLY)
    x, jitter = x[:20_000], JITTER[:20_000]
    levels = distribution.cdf(x) - jitter * distribution.pmf(x)
    assert stats.kstest(levels, "uniform").pvalue > UNLIKELY
    if distribution.std() > 100:  # float32 would leave gaps
        assert stats.chisquare(np.bincount(x % 128, minlength=128)).pvalue > UNLIKELY


@pytest.mark.parametrize("distribution", COUNTS, ids=lambda x: str(x.args))
def test_counts_are_the_quantiles_of_their_words(distribution):
    """This finds a bias of a thousandth of a deviation, which a test of fit would not."""
    size, side = threefry(tuple(KEY[:, None]), np.arange(1000, dtype=np.int32))
    tail, mirrored = (size.view(np.uint32) + 0.5) / 2**33, distribution.args[1:] > (0.5,)
    level, x = np.where((side < 0) ^ mirrored, 1 - tail, tail), counted(distribution)[:1000]
    assert (distribution.cdf(x - 1) - 3e-7 < level).all()
    assert (level < distribution.cdf(x) + 3e-7).all()


def test_counts_at_the_ends():
    for n, p in [*itertools.product([0, 5, 2**31 - 1], [0, 1]), (0, 0.5)]:
        assert (random.binomial(KEY, COUNT, n=n, p=p) == n * p).all()
    assert not random.poisson(KEY, COUNT, rate=0).any()


# Choices


def test_choice_without_weights():
    assert_close(random.choice(KEY, 9, (2, 3)), random.randint(KEY, (2, 3), high=9), **EXACTLY)
    first = random.permutation(KEY, 9)[:6].reshape(2, 3)
    assert_close(random.choice(KEY, 9, (2, 3), replace=False), first, **EXACTLY)


@pytest.mark.parametrize("p", [[7], [0, 3e38, 0, 1e38, 2e38], np.arange(70_001) % 3])
def test_choice_by_weight(p):
    p = np.float32(p)
    counts = np.bincount(random.choice(KEY, len(p), 400_000, p=p), minlength=len(p))
    expected = 400_000 * p.astype(float) / p.sum(dtype=float)
    assert len(counts) == len(p) and not counts[p == 0].any()
    assert len(p) == 1 or stats.chisquare(counts[p > 0], expected[p > 0]).pvalue > UNLIKELY


def test_choice_by_weight_without_replacement():
    p, keys = np.array([0.5, 0, 0.3, 0.15, 0.05]), random.fold_in(KEY, np.arange(20_000))
    picks = pa.vmap(lambda key: random.choice(key, 5, 2, p=p, replace=False))(keys)
    counts = collections.Counter(map(tuple, picks.tolist()))
    pairs = [*itertools.permutations([0, 2, 3, 4], 2)]
    expected = [20_000 * p[i] * p[j] / (1 - p[i]) for i, j in pairs]
    assert stats.chisquare([counts[pair] for pair in pairs], expected).pvalue > UNLIKELY


# Gradients


def slopes(f, parameter):
    """The derivative of each element of a draw in its own parameter."""
    given = np.full(COUNT, parameter, np.float32)
    return pa.value_and_grad(lambda x: f(x).sum())(given)[1].astype(float)


def check_mean(samples, expected):
    assert abs(samples.mean() - expected) < 4 * stats.sem(samples) + 1e-6 * abs(expected)


def gammas(a):
    return random.gamma(KEY, COUNT, a=a)


@pytest.mark.parametrize("a", [1e-3, 0.3, 2, 1e6])
def test_gammas_gradient_is_on_average_torchs_at_each_value(a):
    x, found = gammas(a).astype(float), slopes(gammas, a)
    check_mean(found, 1)
    seen = x > 1e-30
    x, found = x[seen], found[seen]
    implicit = torch._standard_gamma_grad(torch.full(x.shape, a, dtype=float), torch.tensor(x))
    for part in np.array_split(np.argsort(x), 4):
        ratios = found[part] / implicit.numpy()[part]
        assert abs(ratios.mean() - 1) < 4 * stats.sem(ratios) + 1e-3


def test_gradients_of_expectations():
    def of_square(a):
        return pa.value_and_grad(lambda a: (gammas(a) ** 2).sum())(a)[1]

    check_mean(slopes(of_square, 1.5), 2)  # the mean square is a (a + 1)
    for a, b in [(2, 5), (1e-3, 2e-3)]:
        of_a = slopes(lambda a, b=b: random.beta(KEY, COUNT, a=a, b=b), a)
        of_b = slopes(lambda b, a=a: random.beta(KEY, COUNT, a=a, b=b), b)
        check_mean(of_a, b / (a + b) ** 2)
        check_mean(of_b, -a / (a + b) ** 2)
    check_mean(slopes(lambda df: random.student_t(KEY, COUNT, df=df) ** 2, 12), -2 / 10**2)

    alpha = np.tile(np.float32([0.5, 1, 2.5]), (COUNT, 1))
    found = pa.value_and_grad(lambda x: random.dirichlet(KEY, COUNT, alpha=x)[:, 0].sum())(alpha)[1]
    for column, expected in zip(found.T, np.array([3.5, -0.5, -0.5]) / 16, strict=True):
        check_mean(column, expected)


@pytest.mark.parametrize("tiny", [1e-37, 1e-20, 1e-10])
def test_tiny_parameters_have_finite_gradients(tiny):
    assert np.isfinite(slopes(gammas, tiny)).all()
    assert np.isfinite(slopes(lambda a: random.beta(KEY, COUNT, a=a, b=tiny), tiny)).all()


def test_multivariate_normals_gradient_is_torchs():
    given = [np.array([1.0, 2.0]), np.array([[2.0, 0.6], [0.6, 1.0]])]

    def loss(x):
        return (random.multivariate_normal(KEY, 9, mean=x[0], cov=x[1], dtype=float) ** 3).sum()

    mean, cov = (torch.tensor(x, requires_grad=True) for x in given)
    noise = torch.tensor(random.normal(KEY, (9, 2), dtype=float))
    ((mean + noise @ torch.linalg.cholesky(cov).T) ** 3).sum().backward()
    assert_close(pa.value_and_grad(loss)(given)[1], [mean.grad, cov.grad])


# Transformations and mistakes


def test_new_floats_are_no_new_capture():
    def draws(key, a, p):
        counts = random.poisson(key, 4, rate=a), random.binomial(key, 4, n=10**9, p=p)
        return random.gamma(key, 4, a=a), *counts

    compiled, calls = pa.compile(draws), [(KEY, 0.5, 0.1), (KEY, 1e9 + 0.25, 0.7)]
    assert len({compiled.program(*args) for args in calls}) == 1
    for args in calls:
        assert_close(compiled(*args), draws(*args), rtol=1e-6)
    with pytest.raises(pa.ArgumentError, match="a must be positive"):
        pa.compile(lambda key, a: random.gamma(key, 4, a=a))(KEY, np.float32([1, 2, -1, 3]))


def test_wrong_parameters_are_marked_where_they_cannot_raise():
    def draws(x, n):
        cov = torch.diag(x[:2])
        return (
            random.gamma(key, 3, a=x).isnan(),
            random.dirichlet(key, (), alpha=x).isnan(),
            random.multivariate_normal(key, (), mean=x[:2], cov=cov).isnan(),
            random.poisson(key, 3, rate=x).clamp(max=0),
            random.binomial(key, 3, n=0, p=x),
            random.binomial(key, 3, n=n, p=0.5),
            random.choice(key, 3, 2, p=x),
        )

    key = random.key(3, "torch:cpu")
    found = torch.vmap(draws)(torch.tensor([[0.5, -1, math.nan]]), torch.tensor([[0, -1, 2**32]]))
    missing = [[False, True, True], [True] * 3, [True] * 2]
    assert [y[0].tolist() for y in found] == [*missing, *[[0, -1, -1]] * 3, [3, 3]]


def normal_vectors(cov):
    return random.multivariate_normal(KEY, 3, mean=np.zeros(2), cov=np.array(cov))


WRONG, MISTYPED = pa.ArgumentError, pa.ArgumentTypeError
MISTAKES = [
    (lambda: random.gamma(KEY, 3, a=0), WRONG, "a must be positive"),
    (lambda: random.gamma(KEY, 2, a=np.array([1, np.inf])), WRONG, "gamma: a must be positive"),
    (lambda: random.gamma(KEY, 3, a=np.ones(2)), WRONG, "does not broadcast"),
    (lambda: random.gamma(KEY, 3, a="1"), MISTYPED, "a must be a real number"),
    (lambda: random.beta(KEY, 3, a=1, b=math.nan), WRONG, "b must be positive"),
    (lambda: random.student_t(KEY, 3, df=-1), WRONG, "df must be positive"),
    (lambda: random.dirichlet(KEY, 3, alpha=np.array(1)), WRONG, "alpha must have a last axis"),
    (lambda: random.dirichlet(KEY, 3, alpha=np.arange(2)), WRONG, "alpha must be positive"),
    (lambda: normal_vectors([[1, 2], [2, 1]]), WRONG, "positive definite"),
    (lambda: normal_vectors([[1, 0], [0.5, 1]]), WRONG, "cov must be symmetric"),
    (lambda: normal_vectors([1, 1]), WRONG, "mean must have shape"),
    (lambda: random.poisson(KEY, 3, rate=3e9), WRONG, "rate must be from 0"),
    (lambda: random.poisson(KEY, 3, rate=np.array(-1.0)), WRONG, "poisson: rate must be from"),
    (lambda: random.binomial(KEY, 3, n=2.0, p=0.5), MISTYPED, "n must be an int"),
    (lambda: random.binomial(KEY, 3, n=np.array(2**31), p=0.5), WRONG, "n must be from 0"),
    (lambda: random.binomial(KEY, 3, n=2, p=np.array(1 + 1e-12)), WRONG, "p must be from 0 to 1"),
    (lambda: random.choice(KEY, 2, 3, replace=False), WRONG, "needs 3 picks"),
    (lambda: random.choice(KEY, 2, 3, p=np.ones(3)), WRONG, r"p must have shape \(2,\)"),
    (lambda: random.choice(KEY, 2, 3, p=np.array([2, -1])), WRONG, "p must be finite"),
    (lambda: random.choice(KEY, 2, 3, p=np.zeros(2)), WRONG, "at least 1 of its weights"),
    (lambda: random.choice(KEY, 2, 2, p=np.arange(2), replace=False), WRONG, "at least 2 of its"),
]


@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call()

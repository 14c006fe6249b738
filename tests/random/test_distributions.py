"""Each distribution against SciPy's. The keys are fixed, so no test fails by chance."""

import collections
import math

import numpy as np
import pytest
from scipy import special, stats

import portarr as pa
from portarr import random
from portarr_conformance import assert_close

KEY, COUNT, UNLIKELY = random.key(11), 200_000, 1e-3


def test_uniform_and_normal():
    x = random.uniform(KEY, COUNT, low=-2, high=5)
    assert stats.kstest(x, stats.uniform(-2, 7).cdf).pvalue > UNLIKELY
    assert stats.kstest(random.normal(KEY, COUNT), "norm").pvalue > UNLIKELY


def test_neighbouring_elements_and_keys_are_uncorrelated():
    keys = [*random.split(KEY), random.key(12), random.fold_in(KEY, 9)]
    draws = [random.normal(key, COUNT) for key in keys]
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1)]) - np.eye(5)
    assert abs(correlations).max() < 4 / math.sqrt(COUNT)


@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-6), ("float64", 1e-14)])
def test_normal_is_the_quantile_of_uniform(dtype, rtol):
    unit = random.uniform(KEY, COUNT, dtype=dtype).astype(np.float64)
    expected = math.sqrt(2) * special.erfinv(2 * unit - (1 - float(np.finfo(dtype).epsneg)))
    assert_close(random.normal(KEY, COUNT, dtype=dtype), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize(
    ("low", "high"),
    [(-2, 2), (0, math.inf), (-math.inf, -9.5), (5, 6), (-1e-6, 2e-6), (1e-7, 3e-7), (-50, 50)],
)
def test_truncated_normal_even_far_out_and_narrow(low, high):
    x = random.truncated_normal(KEY, 20_000, low=low, high=high).astype(np.float64)
    assert low < x.min() and x.max() < high and len(np.unique(x)) > 18_000
    assert stats.kstest(x, stats.truncnorm(low, high).cdf).pvalue > UNLIKELY


def test_rounding_to_half_precision_keeps_within_the_bounds():
    x = random.truncated_normal(KEY, 20_000, low=0.3, high=1, dtype="bfloat16").astype(np.float64)
    assert (x.min(), x.max()) == (0.30078125, 1 - 2**-8)


def test_bernoulli_and_dropout_keep_their_share():
    hits = int(random.bernoulli(KEY, COUNT, p=0.03).sum())
    assert stats.binomtest(hits, COUNT, 0.03).pvalue > UNLIKELY
    y = pa.dropout(np.ones(COUNT, np.float32), 0.75, KEY)
    assert set(y) == {0, 4} and stats.binomtest(int(y.sum()) // 4, COUNT, 0.25).pvalue > UNLIKELY


def test_randint_has_no_modulo_bias():
    small = random.randint(KEY, COUNT, low=-3, high=4)
    assert stats.chisquare(np.bincount(small + 3, minlength=7)).pvalue > UNLIKELY
    # 32 bits would favour the lowest two thirds by a remainder, and two residues by a product.
    large = random.randint(KEY, COUNT, high=3 * 2**29)
    for classes in (large // 2**29, large % 3):
        assert stats.chisquare(np.bincount(classes, minlength=3)).pvalue > UNLIKELY


def test_randint_takes_a_range_for_each_element():
    x = random.randint(KEY, (500, 3), low=np.array([0, 5, -2]), high=np.int8([[1, 8, 2]]))
    assert [*map(set, x.T)] == [{0}, {5, 6, 7}, {-2, -1, 0, 1}]


@pytest.mark.parametrize(
    ("logits", "shares"),
    [
        ([-np.inf, 0, math.log(3), -np.inf, math.log(6)], [0, 0.1, 0.3, 0, 0.6]),
        ([1e30, 1e30, 0], [0.5, 0.5, 0]),
        ([-np.inf, -3e38, -3e38], [0, 0.5, 0.5]),
        ([np.inf, 0, np.inf], [0.5, 0, 0.5]),
    ],
)
def test_categorical(logits, shares):
    rows, shares = np.broadcast_to(np.float32(logits), (COUNT, len(logits))), np.array(shares)
    counts = np.bincount(random.categorical(KEY, rows), minlength=len(logits))
    assert not counts[shares == 0].any()
    assert stats.chisquare(counts[shares > 0], COUNT * shares[shares > 0]).pvalue > UNLIKELY


def test_every_permutation_is_as_likely():
    orders = pa.vmap(lambda key: random.permutation(key, 4))(random.fold_in(KEY, np.arange(12_000)))
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24 and all(sorted(order) == [0, 1, 2, 3] for order in counts)
    assert stats.chisquare([*counts.values()]).pvalue > UNLIKELY
    assert [random.permutation(KEY, n).tolist() for n in (0, 1)] == [[], [0]]

"""The streams on NumPy, against `jax.random` and against exact arithmetic."""

from fractions import Fraction

import jax
import numpy as np
import pytest

import portarr as pa
from portarr import random
from portarr_conformance import assert_close

SHAPE = (7, 11, 1009)  # more than one piece of a kernel, and no whole number of vectors
KEY = random.split(random.key(3))[0]
EXACTLY = {"rtol": 0, "atol": 0, "check_dtype": True}


@pytest.fixture
def theirs():
    return jax.random.wrap_key_data(KEY.view(np.uint32))


def words(key):
    return np.asarray(jax.random.key_data(key)).view(np.int32)


def test_keys(theirs):
    for seed in (0, 42, 2**31 - 1, 2**32 - 1, -1, -(2**31)):
        assert_close(random.key(seed), words(jax.random.key(seed)), **EXACTLY)
    with jax.enable_x64():
        for seed in (2**32, 2**63 - 1, -(2**40)):
            assert_close(random.key(np.int64(seed)), words(jax.random.key(seed)), **EXACTLY)
    assert_close(np.stack(random.split(KEY, 40)), words(jax.random.split(theirs, 40)), **EXACTLY)
    steps = [0, 5, 2**31, 2**32 - 1]
    expected = np.stack([words(jax.random.fold_in(theirs, i)) for i in steps])
    assert_close(np.stack([random.fold_in(KEY, i) for i in steps]), expected, **EXACTLY)
    assert_close(random.fold_in(KEY, np.array(steps)), expected, **EXACTLY)
    assert_close(random.fold_in(KEY.view(np.uint32), np.array(5)), expected[1], **EXACTLY)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_bit_for_bit_and_normal_to_rounding(theirs, dtype):
    with jax.enable_x64(dtype == "float64"):
        uniform = np.asarray(jax.random.uniform(theirs, SHAPE, dtype))
        normal = np.asarray(jax.random.normal(theirs, SHAPE, dtype))
    assert_close(random.uniform(KEY, SHAPE, dtype=dtype), uniform, **EXACTLY)
    assert_close(random.normal(KEY, SHAPE, dtype=dtype), normal, atol=0, check_dtype=True)


RANGES = [(-1.3, 2.9), (-0.01, 0.01), (5, 5.1), (1e-3, 1e4), (2, 2)]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_range_in_half_precision(theirs, dtype):
    for low, high in RANGES:
        expected = np.asarray(jax.random.uniform(theirs, (5000,), dtype, low, high))
        found = random.uniform(KEY, 5000, low=low, high=high, dtype=dtype)
        assert_close(found, expected, **EXACTLY)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_range_is_one_multiply_add(dtype):
    # That is what XLA makes of it, but not at the level of optimisation of these tests.
    unit = random.uniform(KEY, 500, dtype=dtype).tolist()
    for low, high in np.array([*RANGES, (-1e37, 2e38)], dtype):
        exact = [Fraction(u) * Fraction(float(high - low)) + Fraction(float(low)) for u in unit]
        expected = np.array([*map(float, exact)], dtype)
        assert_close(random.uniform(KEY, 500, low=low, high=high, dtype=dtype), expected, **EXACTLY)
    bounds = {"low": np.full(500, low), "high": np.array(high)}
    assert_close(random.uniform(KEY, 500, **bounds, dtype=dtype), expected, **EXACTLY)


def test_bernoulli_and_dropout(theirs):
    for p in (0.0, 0.1, 1.0):
        assert_close(random.bernoulli(KEY, SHAPE, p=p), jax.random.bernoulli(theirs, p, SHAPE))
    p = np.linspace(0, 1, SHAPE[-1], dtype=np.float32)
    assert_close(random.bernoulli(KEY, SHAPE, p=p), jax.random.bernoulli(theirs, p, SHAPE))
    assert_close(pa.dropout(np.ones(SHAPE), 0.3, KEY) > 0, jax.random.bernoulli(theirs, 0.7, SHAPE))


def test_the_draws_that_use_jaxs_methods(theirs):
    logits = np.random.default_rng(0).standard_normal((5, 400), np.float32)
    assert_close(random.categorical(KEY, logits, axis=0), jax.random.categorical(theirs, logits, 0))
    assert_close(random.permutation(KEY, 3000), jax.random.permutation(theirs, 3000))


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-3, 1000), (0, 2**31), (-(2**31), 2**31)])
def test_randint_scales_all_64_bits(theirs, low, high):
    with jax.enable_x64():
        bits = np.asarray(jax.random.bits(theirs, (2000,), "uint64")).tolist()
    expected = np.int32([low + (word * (high - low) >> 64) for word in bits])
    assert_close(random.randint(KEY, 2000, low=low, high=high), expected, **EXACTLY)

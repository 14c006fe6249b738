"""`portarr.random` and `dropout`. The stored values are a promise: no release may change them."""

import numpy as np
import pytest

import portarr as pa
from portarr import random
from portarr.plugin import constant, dtype_of, host_dtype
from portarr_conformance import assert_close

SEED, SHAPE = 2024, (2, 3)
EXACTLY = {"rtol": 0, "atol": 0, "check_dtype": True}
KEPT = np.array([[True, True, False], [True, False, False]])


def _split(key):
    return pa.namespace(key).stack(random.split(key, 3))


def _categorical(key):
    return random.categorical(key, constant([[0, 1, -np.inf, 0.5]] * 6, key, "float32"))


STREAMS = {
    "split": (
        _split,
        np.int32([[1982900149, 1742385569], [-1245793169, -1474264064], [2144031507, -1493436446]]),
    ),
    "fold_in": (lambda key: random.fold_in(key, 7), np.int32([-398568199, -88185865])),
    "uniform": (
        lambda key: random.uniform(key, SHAPE),
        np.float32([[587019, 970520, 7116882], [1447023, 7568887, 5249408]]) / 2**23,
    ),
    "uniform in a range": (
        lambda key: random.uniform(key, SHAPE, low=-1.3, high=2.9),
        np.float32([[-1.0060918, -0.81408095, 2.2632735], [-0.5755059, 2.4895828, 1.3282684]]),
    ),
    "normal": (
        lambda key: random.normal(key, SHAPE),
        np.float32([[-1.4759537, -1.1967856, 1.0295888], [-0.9443375, 1.2946621, 0.32069227]]),
    ),
    "truncated_normal": (
        lambda key: random.truncated_normal(key, SHAPE, low=-1, high=3),
        np.float32([[-0.7808799, -0.65622854, 1.1325846], [-0.5142081, 1.3823454, 0.47977334]]),
    ),
    "bernoulli": (lambda key: random.bernoulli(key, SHAPE, p=0.6), KEPT),
    "randint": (
        lambda key: random.randint(key, SHAPE, low=-5, high=2**31),
        np.int32([[991450072, 1524587062, 1072015751], [435944141, 2008818967, 23177255]]),
    ),
    "categorical": (_categorical, np.int32([1, 0, 3, 1, 1, 0])),
    "permutation": (lambda key: random.permutation(key, 6), np.int32([4, 1, 2, 3, 0, 5])),
}


def check_stream(name, found, device):
    rounding = {"rtol": 2e-6} if "normal" in name else {}  # each library has its own log
    assert_close(found, STREAMS[name][1], **EXACTLY | rounding, note=name)
    assert pa.device_of(found) == device


@pytest.mark.parametrize("name", STREAMS)
def test_streams(device, name):
    check_stream(name, STREAMS[name][0](random.key(SEED, device)), device)


def test_streams_are_the_same_in_a_program(device):
    every = pa.compile(lambda key: {name: draw(key) for name, (draw, _) in STREAMS.items()})
    for name, found in every(random.key(SEED, device)).items():
        check_stream(name, found, device)


def test_half_precision_streams(device):
    steps = {
        "float16": [[88, 193, 659], [888, 953, 7]],
        "bfloat16": [[80, 440, 960], [24, 368, 888]],
    }
    for half in steps.keys() & device.dtypes:
        found = random.uniform(random.key(SEED, device), SHAPE, dtype=half)
        assert_close(found, (np.array(steps[half]) / 1024).astype(host_dtype(half)), **EXACTLY)


def test_each_example_of_a_batch_has_its_keys_numbers(device):
    keys = pa.to_device(np.stack([random.key(1), random.key(SEED)]), device)
    found = pa.vmap(STREAMS["bernoulli"][0])(keys)
    assert_close(found, np.stack([STREAMS["bernoulli"][0](random.key(1)), KEPT]), **EXACTLY)


def test_dropout_and_its_gradient(device):
    host = np.float32([[1, 2, np.nan], [4, np.inf, 6]])
    x, key = pa.to_device(host, device), random.key(SEED, device)

    def loss(x):
        y = pa.dropout(x, 0.4, key)
        return pa.namespace(y).sum(y * y)

    scale = np.float32(1 / 0.6)
    assert_close(pa.dropout(x, 0.4, key), np.where(KEPT, host * scale, 0), **EXACTLY)
    assert_close(pa.value_and_grad(loss)(x)[1], np.where(KEPT, 2 * host * scale**2, 0))


def test_draws_of_no_axes_and_of_no_elements(device):
    key = random.key(SEED, device)
    assert_close(random.bernoulli(key, (), p=0.6), np.array(True), **EXACTLY)
    empty = random.bernoulli(key, (0, 2))
    assert (tuple(empty.shape), dtype_of(empty)) == ((0, 2), "bool")


def _with_parameters(key):
    a, cov = constant([0.3, 2, 50], key, "float32"), constant([[2, 1], [1, 3]], key, "float32")
    return {
        "exponential": random.exponential(key, 3),
        "gamma": random.gamma(key, 3, a=a),
        "beta": random.beta(key, 3, a=a, b=4),
        "student_t": random.student_t(key, 3, df=a),
        "dirichlet": random.dirichlet(key, (), alpha=a),
        "multivariate_normal": random.multivariate_normal(key, (), mean=a[:2], cov=cov),
        "poisson": random.poisson(key, 3, rate=a),
        "binomial": random.binomial(key, 3, n=2 * 10**9, p=a * 2.0**-26),
        "choice": random.choice(key, 3, 6, p=a % 7),
        "choice without replacement": random.choice(key, 3, 3, p=a, replace=False),
    }


def test_streams_with_parameters(device):
    expected = {
        "exponential": np.float32([0.07254717, 0.12295325, 1.8864995]),
        "gamma": np.float32([0.09609034, 1.6600038, 49.507904]),
        "beta": np.float32([0.029789034, 0.20359805, 0.93574035]),
        "student_t": np.float32([-7.046412, 2.2032166, 0.94453615]),
        "dirichlet": np.float32([0.0018744221, 0.032381475, 0.965744]),
        "multivariate_normal": np.float32([-1.7873137, -0.935941]),
        "poisson": np.int32([0, 2, 55]),
        "binomial": np.int32([7, 62, 1516]),
        "choice": np.int32([1, 2, 1, 1, 2, 0]),
        "choice without replacement": np.int32([2, 1, 0]),
    }
    found = pa.compile(_with_parameters)(random.key(SEED, device))
    for name, values in expected.items():
        rtol = 1e-5 if values.dtype == np.float32 else 0
        assert_close(found[name], values, **EXACTLY | {"rtol": rtol}, note=name)


def test_a_gamma_draws_gradient_is_its_slope(device):
    def total(a, key):
        return pa.namespace(a).sum(random.gamma(key, 3, a=a))

    a, key = np.float32([0.3, 2, 50]), random.key(SEED)
    above, below = (random.gamma(key, 3, a=a * factor) for factor in (1.005, 0.995))
    found = pa.value_and_grad(total)(*pa.to_device((a, key), device))[1]
    assert_close(found, (above - below) / (a / 100), rtol=1e-3)

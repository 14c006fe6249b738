"""The layout of a gradient tree, whatever ties and cycles the parameters have."""

import random
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

Pair = namedtuple("Pair", "left right")
CONTAINERS = [list, tuple, Pair._make, lambda x: dict(enumerate(x))]
CONTAINERS += [lambda x: SimpleNamespace(a=x[0], b=x[1])]


def squares(params):
    return sum((x * x).sum() for x in pa.leaves(params))


def test_random_sharing_gives_each_gradient_once_and_steps_once():
    rng = random.Random(0)
    for _ in range(100):
        pool = [np.array([i + 1.0]) for i in range(3)]
        for _ in range(rng.randrange(1, 6)):
            pool.append(rng.choice(CONTAINERS)([rng.choice(pool[-2:]), rng.choice(pool)]))
        params = pool[-1]
        grads = pa.value_and_grad(squares)(params)[1]
        assert type(grads) is type(params)
        first = pa.leaves(pa.fmap_with_path(lambda path, x: path, params), is_leaf=is_path)
        assert pa.leaves(pa.fmap_with_path(lambda path, g: path, grads), is_leaf=is_path) == first
        assert_close(pa.leaves(grads, ties=False), [2 * x for x in pa.leaves(params)])
        stepped = optim.update(optim.setup(optim.SGD(lr=0.25), params), params, grads)[1]
        assert_close(pa.leaves(stepped), [x / 2 for x in pa.leaves(params)])


def is_path(x):
    return isinstance(x, str)


def test_a_cycle_does_not_repeat_a_gradient():
    params = {"w": np.ones(1), "child": SimpleNamespace(w=np.full(1, 2.0))}
    params["child"].parent = params
    grads = pa.value_and_grad(squares)(params)[1]
    assert_close([grads["w"], grads["child"].w], [[2], [4]])
    assert grads["child"].parent["w"] is None
    stepped = optim.update(optim.setup(optim.SGD(lr=0.25), params), params, grads)[1]
    assert_close(stepped["child"].parent["w"], [0.5])


def test_an_array_in_a_closure_is_reported():
    hidden = np.ones(1)
    with pytest.warns(pa.LeftBehindWarning, match="'layer'"):
        pa.value_and_grad(squares)({"w": np.ones(1), "layer": lambda x: x * hidden})


def test_a_float_is_not_mistaken_for_its_gradient():
    params = {"w": np.ones(1), "b": 0.5, "c": np.float32(2), "heads": 4}
    with pytest.warns(pa.LeftBehindWarning, match="NumPy scalar at 'c' is"):
        grads = pa.value_and_grad(squares)(params)[1]
    assert_close(grads, {"w": [2], "b": None, "c": None, "heads": 4})

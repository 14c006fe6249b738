"""The tape's rules against torch's autograd, kinks and awkward shapes included."""

import random

import numpy as np
import pytest
import torch

import portarr as pa
from portarr.plugin import backend_of
from portarr_conformance import assert_close
from portarr_conformance.cases_edges import KINKS, TIES
from portarr_conformance.cases_standard import CASES
from portarr_conformance.gradients import as_loss, inputs


def by_torch(loss, arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    value = loss(tensors)
    return value.detach(), list(torch.autograd.grad(value, tensors, materialize_grads=True))


def agree(function, *arrays, note=""):
    loss, arrays = as_loss(function), [np.asarray(x, np.float64) for x in arrays]
    assert_close(pa.value_and_grad(loss)(arrays), by_torch(loss, arrays), note=note)


@pytest.mark.parametrize("case", CASES)
def test_each_rule(case):
    function, shapes = CASES[case]
    agree(function, *inputs(shapes, seed=1))


@pytest.mark.parametrize("case", KINKS)
def test_kinks_and_zeros(case):
    agree(KINKS[case], TIES)


def test_random_broadcasts():
    rng = random.Random(0)
    names = "add subtract multiply divide pow maximum minimum atan2 hypot logaddexp remainder"
    for seed in range(150):
        whole = [rng.choice([0, 1, 2, 2, 3, 3]) for _ in range(rng.randrange(4))]
        shapes = [
            tuple(rng.choice([1, n, n]) for n in whole[rng.randrange(len(whole) + 1) :])
            for _ in range(2)
        ]
        name = rng.choice(names.split())
        function = lambda xp, a, b, name=name: getattr(xp, name)(a, b)  # noqa: E731
        agree(function, *inputs(shapes, seed), note=f"{name} {shapes}")


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "prod", "var", "std"])
def test_random_reductions(name):
    rng = random.Random(1)
    for seed in range(20):
        shape = tuple(rng.randrange(1, 4) for _ in range(rng.randrange(4)))
        axes = tuple(
            i - rng.choice([0, len(shape)]) for i in range(len(shape)) if rng.random() < 0.6
        )
        options = {"axis": axes or None, "keepdims": rng.random() < 0.5}
        function = lambda xp, x, options=options: getattr(xp, name)(x, **options)  # noqa: E731
        agree(function, *inputs([shape], seed), note=f"{shape} {options}")


def random_key(rng, shape):
    def part(n):
        start, stop = (rng.choice([None, *range(-n - 1, n + 2)]) for _ in range(2))
        basic = [
            slice(start, stop, rng.choice([None, 2, -1, -2])),
            slice(None),
            rng.randrange(-n, n),
        ]
        repeats = [rng.randrange(-n, n) for _ in range(2)]
        mask = np.arange(n) < 2 if n > 1 else slice(None)
        return rng.choice([*basic, *basic, repeats, np.array([repeats] * 3), mask, np.int64(0)])

    key = [part(n) for n in shape]
    start = rng.randrange(len(key) + 1)
    if rng.random() < 0.4:
        key[start : rng.randrange(start, len(key) + 1)] = [...]
    else:
        del key[start:]
    if rng.random() < 0.3:
        key.insert(rng.randrange(len(key) + 1), None)
    return key[0] if len(key) == 1 else tuple(key)


@pytest.mark.parametrize("mutable", [True, False])
def test_random_indices_add_up_as_numpy_does(mutable, monkeypatch):
    monkeypatch.setattr(backend_of(np.ones(1)), "mutable", mutable)
    rng = random.Random(2)
    for seed in range(300):
        shape = tuple(rng.randrange(1, 5) for _ in range(rng.randrange(4)))
        keys, (x,) = [random_key(rng, shape) for _ in range(2)], inputs([shape], seed)
        expected = np.zeros(shape)
        for i, key in enumerate(keys):
            weights = np.cos(np.arange(x[key].size) + i).reshape(x[key].shape)
            np.add.at(expected.reshape(-1), np.arange(x.size).reshape(shape)[key], weights)
        loss = as_loss(lambda xp, x, keys=keys: [x[key] for key in keys])
        assert_close(pa.value_and_grad(loss)([x])[1], [expected], note=f"{shape} {keys}")


def test_masks_and_methods():
    agree(
        lambda xp, x: (x[x > 0.5], x.reshape(3, -1).sum(0), x.ravel().mean(), +x.T, *x),
        *inputs([(2, 3)]),
    )


def test_empty_arrays():
    def function(xp, a, b):
        return xp.concat([b, a, b]), xp.sum(b, axis=0), b @ a.mT, a[:0, :], xp.tile(b, (1, 2))

    agree(function, *inputs([(2, 3), (0, 3)]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_adds_up_in_float32(dtype):
    w, x = pa.to_device([np.ones(2), np.full((4096, 2), 0.5)], "numpy", dtype=dtype)
    grad = pa.value_and_grad(lambda w: (w * x).astype(np.float32).sum())(w)[1]
    assert grad.dtype == w.dtype
    assert_close(grad, [2048, 2048])


def test_untidy_arrays_give_what_tidy_ones_do():
    (x,) = inputs([(3, 4)])
    frozen = np.broadcast_to(x, x.shape)
    for untidy in (x.astype(">f8"), np.asfortranarray(x), np.repeat(x, 2, 1)[:, ::2], frozen):
        grad = pa.value_and_grad(lambda x: (x @ x.T).sum() + x[1:].sum() + x[[0, 0]].sum())(untidy)[
            1
        ]
        assert_close(grad, 2 * x.sum(0) + np.array([[2], [1], [1]]))

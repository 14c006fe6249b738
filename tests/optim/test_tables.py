"""Random trees of parameters, whose groups are tables of rows, against the float64 oracles."""

import random
from functools import partial

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance import oracles_optim as oracles

SHAPES = [(), (1,), (0, 3), (7,), (16,), (3, 11), (2, 5, 3, 4), (4097,), (65, 1009), (131073,)]
RULES = [
    (optim.Adam(0.1), partial(oracles.adam, lr=0.1)),
    (optim.LAMB(0.1), partial(oracles.lamb, lr=0.1)),
    (optim.Momentum(0.1, 0.5), partial(oracles.sgd, lr=0.1, momentum=0.5)),
]


def laid_out(chance, x):
    """The same values, in C order, with the axes reversed, or with gaps."""
    layouts = [x.copy(), x.copy(), np.array(x.T, order="C").T, np.stack([x, x], -1)[..., 0]]
    return chance.choice(layouts)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_layouts_and_skipped_gradients(device, seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    (rule, oracle), shapes = RULES[seed % 3], chance.choices(SHAPES, k=7)

    def drawn():
        return [np.asarray(numbers.normal(size=shape), np.float32) for shape in shapes]

    def placed(tree):
        return pa.to_device(pa.fmap(partial(laid_out, chance), tree), device, copy=False)

    first = drawn()
    grads = [[dx if chance.random() < 0.8 else None for dx in drawn()] for _ in range(3)]
    update = partial(optim.update, inplace=seed % 2 == 0)
    update = pa.compile(update) if seed > 2 else update
    params = placed(first)
    state = optim.setup(rule, params)
    with pa.strict():
        for given in grads:
            state, params = update(state, params, placed(given))
    for n, (x, y) in enumerate(zip(first, params, strict=True)):
        taken = [np.float64(given[n]) for given in grads if given[n] is not None]
        assert_close(y, oracle(np.float64(x), taken) if x.size else x)


def test_a_gradient_may_be_a_parameter_that_has_another_step_count():
    a, b = np.ones(3), np.full(3, 2.0)
    state, _ = optim.update(optim.setup(optim.SGD(0.5), [a, b]), [a, b], [None, 0 * b])
    for _ in range(2):
        expected = [a - b / 2, b - a / 2]
        state, (a, b) = optim.update(state, [a, b], [b, a], inplace=True)
        assert_close([a, b], expected)

"""An optimiser's step among a program's kernels, and the arrays that it may not write over."""

import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

RULE = optim.SGD(lr=0.5)
START = np.random.default_rng(0).normal(size=(40, 30)).astype(np.float32)


def stepper(inplace=True):
    return pa.compile(
        lambda state, p, g: optim.update(state, p, [x * 2 for x in g], inplace=inplace)
    )


@pytest.mark.parametrize("name", ["numpy", "torch:cpu"])
def test_it_is_part_of_the_one_call_and_writes_in_place(name):
    params, grads = (pa.to_device([START, START[0].copy()], name, copy=True) for _ in range(2))
    with pa.record() as calls:
        _, new = stepper()(optim.setup(RULE, params), params, grads)
    (step,) = (call for call in calls if call.op == "optim.update")
    assert step.reason == "among the program's host kernels"
    assert new[0] is params[0] and new[1] is params[1]
    assert_close(new, [0 * START, 0 * START[0]])


@pytest.mark.parametrize("view", [np.s_[1:], np.s_[:0:-1]], ids=["shifted", "reversed"])
def test_a_later_call_whose_gradient_overlaps_its_parameter(view):
    step, params = stepper(), [START[:-1].copy()]
    state, _ = step(optim.setup(RULE, params), params, [START[1:].copy()])
    memory = START.copy()
    assert_close(step(state, [memory[:-1]], [memory[view]])[1], [START[:-1] - START[view]])


def test_parameters_that_cannot_be_written_are_replaced_and_the_others_are_not():
    params = [START.copy(), START.copy(), START.T.copy().T]
    params[1].flags.writeable, old = False, [*params]
    _, new = stepper()(optim.setup(RULE, params), params, [np.ones_like(START)] * 3)
    assert_close([new, params], [[START - 1] * 3] * 2)
    assert new[0] is old[0] and (old[1] == START).all()


@pytest.mark.parametrize("inplace", [False, True])
def test_a_torch_parameter_stays_one(inplace):
    params = [torch.nn.Parameter(torch.tensor(x)) for x in (START, START.T)]
    with torch.no_grad():
        grads = [torch.ones_like(x) for x in params]
        _, new = stepper(inplace)(optim.setup(RULE, params), params, grads)
    assert all(type(x) is torch.nn.Parameter and x.requires_grad for x in new)
    assert_close(new, [START - 1, START.T - 1])


def test_a_later_check_that_fails_leaves_the_step_untaken():
    @pa.compile
    def f(state, params, ids):
        state, params = optim.update(state, params, [params[0] * 2], inplace=True)
        return state, params, pa.embedding(params[0], ids + 1)

    params = [START.copy()]
    with pytest.raises(IndexError, match="40"):
        f(optim.setup(RULE, params), params, np.array([39]))
    assert (params[0] == START).all()


@pytest.mark.parametrize("name", ["numpy", "torch:cpu", "jax:cpu:0", "mlx"])
def test_two_steps_in_place_both_reach_the_caller_s_tree(name):
    @pa.compile
    def f(state, params, grads):
        for _ in range(2):
            optim.update(state, params, grads, inplace=True)

    params, grads = pa.to_device([[START], [np.ones_like(START)]], name, copy=True)
    f(optim.setup(RULE, params), params, grads)
    assert_close(params, [START - 1])

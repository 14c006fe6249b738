"""Every rule against its oracle: fused and eager, in place and not."""

from functools import partial

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance import oracles_optim as oracles
from portarr_conformance.checks import needs
from portarr_conformance.runners import each_runner

STEPS = 12


def case(rule, oracle, **options):
    return rule(**options), partial(oracle, **options)


def warm_cosine(t):
    return 0.02 * (t / 3 if t <= 3 else (1 + np.cos(np.pi * min((t - 4) / 6, 1))) / 2)


RULES = {
    "SGD": case(optim.SGD, oracles.sgd, lr=0.1),
    "SGD-dampened": case(
        optim.SGD, oracles.sgd, lr=0.1, momentum=0.8, dampening=0.3, weight_decay=0.1, maximize=True
    ),
    "Momentum": case(optim.Momentum, oracles.sgd, lr=0.05, momentum=0.8),
    "Nesterov": (optim.Nesterov(0.05), partial(oracles.sgd, lr=0.05, momentum=0.9, nesterov=True)),
    "Adam": case(optim.Adam, oracles.adam, lr=0.02),
    "Adam-scheduled": (
        optim.Adam(optim.Warmup(optim.Cosine(0.02, 6), 3)),
        partial(oracles.adam, lr=warm_cosine),
    ),
    "AdamW": case(optim.AdamW, partial(oracles.adam, decoupled=True), lr=0.02, weight_decay=0.3),
    "AMSGrad": case(optim.AMSGrad, partial(oracles.adam, amsgrad=True), lr=0.02, betas=(0.8, 0.5)),
    "Adamax": case(optim.Adamax, oracles.adamax, lr=0.02),
    "NAdam": case(optim.NAdam, oracles.nadam, lr=0.02),
    "RAdam": case(optim.RAdam, oracles.radam, lr=0.1),
    "Adagrad": case(optim.Adagrad, oracles.adagrad, lr_decay=0.1, initial_accumulator_value=0.2),
    "Adadelta": case(optim.Adadelta, oracles.adadelta, lr=5.0),
    "RMSprop": case(optim.RMSprop, oracles.rmsprop, momentum=0.5, centered=True),
    "Rprop": case(optim.Rprop, oracles.rprop, step_sizes=(4e-3, 0.013)),
    "Adafactor": case(optim.Adafactor, oracles.adafactor, eps=(1e-7, 1e-3), weight_decay=0.1),
    "Muon": case(optim.Muon, oracles.muon, lr=0.02),
    "Lion": case(optim.Lion, oracles.lion, lr=0.02, weight_decay=0.1),
    "AdaBelief": case(optim.AdaBelief, oracles.adabelief, lr=0.02),
    "LAMB": case(optim.LAMB, oracles.lamb, lr=0.02, weight_decay=0.1),
    "LARS": case(optim.LARS, oracles.lars, lr=10.0, weight_decay=0.1),
    "Yogi": case(optim.Yogi, oracles.yogi, lr=0.02),
    "OAdam": case(optim.OAdam, oracles.oadam, lr=0.02),
    "decays": (
        optim.chain(optim.WeightDecay(0.2), optim.SignDecay(0.1), optim.SGD(0.1)),
        partial(oracles.decayed, lr=0.1, weight_decay=0.2, sign_decay=0.1),
    ),
    "clips": (
        optim.chain(optim.ClipValue(1.0), optim.ClipNorm(1.5), optim.SGD(0.1)),
        lambda x, gs: oracles.sgd(x, oracles.clipped(np.clip(gs, -1, 1), 1.5), lr=0.1),
    ),
    "Accumulate": (
        optim.Accumulate(optim.Adam(optim.Linear(0.1, 4)), 3),
        lambda x, gs: oracles.adam(x, oracles.means(gs, 3), lr=lambda t: 0.1 * (5 - t) / 4),
    ),
    "MixedPrecision": (optim.MixedPrecision(optim.SGD(0.1)), partial(oracles.sgd, lr=0.1)),
}


def problem(name, steps=STEPS):
    """Parameters, and gradients for each step, as float64 arrays that float32 holds exactly."""
    rng = np.random.default_rng(0)
    shapes = [(5, 3), (3, 5)] if name == "Muon" else [(2, 3, 4), ()]
    draw = [[rng.normal(size=shape) for shape in shapes] for _ in range(steps + 1)]
    params, *grads = [[np.array(np.float32(x), np.float64) for x in tree] for tree in draw]
    return params, grads


def train(rule, params, grads, device, inplace=False):
    params = pa.to_device(params, device, dtype="float32")
    state = optim.setup(rule, params)
    for own in grads:
        state, params = optim.update(state, params, pa.adapt(own, params), inplace=inplace)
    return params


@pytest.mark.parametrize("name", RULES)
def test_rule_follows_its_oracle(device, name):
    (rule, oracle), (params, grads) = RULES[name], problem(name)
    expected = [oracle(x, [own[i] for own in grads]) for i, x in enumerate(params)]
    start = pa.to_device(params, device, dtype="float32")
    for route in each_runner(device):
        result = train(rule, params, grads, device, inplace=True)
        assert_close(result, expected, atol=2e-5, note=route)
        assert_close(result, start, atol=np.inf, check_dtype=True, check_device=True, note=route)


@pytest.mark.parametrize("name", ["NAdam", "LAMB", "Accumulate", "Adafactor"])
def test_a_step_that_is_not_in_place_leaves_its_inputs_alone(device, name):
    (rule, oracle), (params, grads) = RULES[name], problem(name, 3)
    expected = [oracle(x, [own[i] for own in grads]) for i, x in enumerate(params)]
    for route in each_runner(device):
        x = pa.to_device(params, device, dtype="float32")
        state = optim.setup(rule, x)
        for own in grads:
            inputs = state, x, pa.adapt(own, x)
            before = pa.to_device(inputs, "numpy", copy=True)
            state, x = optim.update(*inputs)
            assert_close(inputs, before, rtol=0, atol=0, note=route)
        assert_close(x, expected, note=route)


def test_global_norm_spans_rules_and_counts_a_tied_array_once(device):
    w, b, dw, db = (pa.to_device(np.float32(v), device) for v in ([0, 0], [0], [3, 0], [4]))
    clip = optim.ClipGlobalNorm(1.0)
    rules = {"b": optim.chain(clip, optim.SGD(2.0)), "*": optim.chain(clip, optim.SGD(1.0))}
    params = {"w": w, "again": w, "b": b}
    for route in each_runner(device):
        grads = {"w": dw, "again": None, "b": db}
        _, result = optim.update(optim.setup(rules, params), params, grads)
        assert_close(result, {"w": [-0.6, 0], "again": [-0.6, 0], "b": [-1.6]}, note=route)


def test_complex_parameters_step_as_pairs_of_reals(device):
    needs(device, "complex64")
    params, grads = problem("Adam")
    as_complex = [[np.asarray(x + 1j * x**2) for x in tree] for tree in (params, *grads)]
    expected = [
        oracles.adam(x, [g[i] for g in grads], 0.02)
        + 1j * oracles.adam(x**2, [g[i] ** 2 for g in grads], 0.02)
        for i, x in enumerate(params)
    ]
    for route in each_runner(device):
        result = train(optim.Adam(0.02), as_complex[0], as_complex[1:], device, inplace=True)
        assert_close(result, expected, note=route)


def test_float16_adam_neither_underflows_nor_widens(device):
    needs(device, "float16")
    x, dx = pa.to_device([np.ones(2), np.array([0, 1e-3])], device, dtype="float16")
    for route in each_runner(device):
        state, result = optim.update(optim.setup(optim.Adam(lr=1e-3), x), x, dx)
        assert_close(result, np.float16([1, 0.999]), rtol=0, atol=0, check_dtype=True, note=route)
        moments = [np.float32([0, 1e-4]), np.float32([0, 1e-9])]
        assert_close(pa.leaves(state), moments, rtol=2e-3, atol=0, check_dtype=True, note=route)


def test_master_weights_gather_steps_too_small_for_bfloat16(device):
    needs(device, "bfloat16")
    x, dx = pa.to_device([np.ones(1), np.zeros(1)], device, dtype="bfloat16")
    state = optim.setup(optim.MixedPrecision(optim.AdamW(lr=1e-2, weight_decay=0.01)), x)
    for _ in range(100):
        state, x = optim.update(state, x, dx)
    assert_close(x, [0.99], rtol=0, atol=2**-9)
    assert_close(pa.leaves(state)[0], [(1 - 1e-4) ** 100])

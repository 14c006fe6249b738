"""The rules against torch and optax themselves, defaults included, and under `jax.jit`.

The rules run eagerly here, in float64. The conformance kit ties each runner to the same numbers.
"""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.plugin import backend_of
from portarr.program.runner import Runner, runners
from portarr_conformance import assert_close
from portarr_conformance.test_optim_rules import RULES, problem

DECAYING = {"weight_decay": 0.1, "maximize": True}
TORCH = [
    ("SGD", {"momentum": 0.9, "dampening": 0.2, **DECAYING}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"amsgrad": True, "betas": (0.0, 0.9), **DECAYING}),
    ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"amsgrad": True, "eps": 0.01}),
    ("Adamax", {"eps": 0.01, **DECAYING}),
    ("NAdam", {"momentum_decay": 0.1, **DECAYING}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {"betas": (0.8, 0.7), **DECAYING}),
    ("RAdam", {"betas": (0.8, 0.5), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01, **DECAYING}),
    ("Adadelta", {"rho": 0.5, **DECAYING}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 0.01, **DECAYING}),
    ("Rprop", {"etas": (0.3, 1.5), "step_sizes": (1e-3, 0.02), "maximize": True}),
    ("Adafactor", {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.01, 2.0), "d": 1.2, **DECAYING}),
    ("Muon", {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
]
TORCH_NAMES = sorted({name for name, _ in TORCH})


@pytest.fixture
def eager(monkeypatch):
    backend_of(np.ones(1)).load_routes()
    monkeypatch.setitem(runners, "numpy", Runner())


def ours(rule, params, grads):
    state = optim.setup(rule, params)
    for own in grads:
        state, params = optim.update(state, params, own)
    return params


def in_torch(make, params, grads, before=lambda xs: None):
    xs = [torch.tensor(x, requires_grad=True) for x in params]
    optimizer = make(xs)
    for own in grads:
        for x, dx in zip(xs, own, strict=True):
            x.grad = torch.tensor(dx)
        before(xs)
        optimizer.step()
    return xs


@pytest.mark.parametrize(("name", "options"), [*TORCH, *((name, {}) for name in TORCH_NAMES)])
def test_torch_gives_the_same_numbers(eager, name, options):
    params, grads = problem(name, steps=60)
    expected = in_torch(lambda xs: getattr(torch.optim, name)(xs, **options), params, grads)
    # torch rounds Muon's matrix products to bfloat16, and NAdam's product of momenta to float32.
    atol = {"Muon": 5e-4, "NAdam": 1e-8}.get(name, 1e-12)
    assert_close(ours(getattr(optim, name)(**options), params, grads), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", TORCH_NAMES)
def test_arguments_have_torchs_names_order_and_defaults(name):
    machinery = {"params", "foreach", "fused", "capturable", "differentiable"}
    theirs = inspect.signature(getattr(torch.optim, name)).parameters.values()
    theirs = {p.name: p.default for p in theirs if p.name not in machinery}
    mine = inspect.signature(getattr(optim, name)).parameters
    assert {key: mine[key].default for key in theirs} == theirs
    positional = [key for key, p in mine.items() if p.kind is not p.KEYWORD_ONLY]
    assert positional == [key for key in theirs if key in positional]


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Rprop", "NAdam"])
def test_complex_parameters_follow_torch(eager, name):
    params, grads = problem(name)
    params, *grads = [[np.asarray(x + 1j * np.cos(9 * x)) for x in own] for own in (params, *grads)]
    expected = in_torch(getattr(torch.optim, name), params, grads)
    assert_close(ours(getattr(optim, name)(), params, grads), expected, atol=1e-8)


def test_global_clipping_follows_torch(eager):
    params, grads = problem("SGD")
    clip = torch.nn.utils.clip_grad_norm_
    expected = in_torch(torch.optim.SGD, params, grads, lambda xs: clip(xs, 5.5))
    assert_close(ours(optim.chain(optim.ClipGlobalNorm(5.5), optim.SGD()), params, grads), expected)


OPTAX = [
    (optim.Lion(0.01), optax.lion(0.01)),
    (optim.AdaBelief(0.01), optax.adabelief(0.01)),
    (
        optim.AdaBelief(0.01, weight_decay=0.1, nesterov=True),
        optax.adabelief(0.01, weight_decay=0.1, nesterov=True),
    ),
    (optim.LAMB(0.01), optax.lamb(0.01)),
    (optim.LAMB(0.01, (0.8, 0.9), 0.1, 0.2, 0.3), optax.lamb(0.01, 0.8, 0.9, 0.1, 0.2, 0.3)),
    (optim.LARS(3.0), optax.lars(3.0)),
    (optim.LARS(3.0, 0.1, eps=0.2, nesterov=True), optax.lars(3.0, 0.1, eps=0.2, nesterov=True)),
    (optim.Yogi(0.01), optax.yogi(0.01)),
    (optim.OAdam(0.01), optax.optimistic_adam_v2(0.01)),
    (
        optim.OAdam(0.01, alpha=0.5, beta=2, nesterov=False),
        optax.optimistic_adam_v2(0.01, alpha=0.5, beta=2, nesterov=False),
    ),
    (optim.Accumulate(optim.Adam(0.01), 4), optax.MultiSteps(optax.adam(0.01), 4)),
]


@pytest.mark.parametrize(("rule", "theirs"), OPTAX, ids=lambda x: type(x).__name__)
def test_optax_gives_the_same_numbers(eager, rule, theirs):
    params, grads = problem("", steps=60)
    # A norm of 0 is a special case of trust ratios.
    params, grads = [*params, 0 * params[0]], [[*own, -own[0]] for own in grads]

    @jax.jit
    def step(state, xs, dxs):
        updates, state = theirs.update(dxs, state, xs)
        return state, optax.apply_updates(xs, updates)

    with jax.enable_x64():
        state, expected = theirs.init(jax.tree.map(jnp.asarray, params)), params
        for own in grads:
            state, expected = step(state, expected, own)
        assert_close(ours(rule, params, grads), expected, atol=1e-8)


@pytest.mark.parametrize("name", RULES)
def test_each_rule_works_with_a_traced_step(name):
    (rule, oracle), (params, grads) = RULES[name], problem(name)
    x = jnp.asarray(params[0])
    state, step = optim.setup(rule, x), jax.jit(lambda *args: optim.update(*args))
    with pa.strict():
        for own in grads:
            state, x = step(state, x, jnp.asarray(own[0]))
    assert_close(x, oracle(params[0], [own[0] for own in grads]), atol=2e-5)
    assert step._cache_size() == 1


@pytest.mark.parametrize(
    ("schedule", "theirs"),
    [
        (optim.Constant(0.3), optax.constant_schedule(0.3)),
        (optim.Linear(0.3, 10, end=0.1), optax.linear_schedule(0.3, 0.1, 10)),
        (optim.Cosine(0.3, 10, end=0.03), optax.cosine_decay_schedule(0.3, 10, alpha=0.1)),
        (optim.Exponential(0.3, 0.5, steps=4), optax.exponential_decay(0.3, 4, 0.5)),
        (
            optim.Piecewise([3, 7], [1, 0.5, 0.1]),
            optax.piecewise_constant_schedule(1.0, {3: 0.5, 7: 0.2}),
        ),
        (optim.Warmup(0.4, 4), optax.linear_schedule(0.1, 0.4, 3)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_schedules_follow_optax(schedule, theirs):
    expected = [float(theirs(count)) for count in range(14)]
    for rate in (schedule, jax.jit(schedule.__call__)):
        np.testing.assert_allclose([rate(t) for t in range(1, 15)], expected, rtol=1e-5)

"""Steps inside `compile` are the eager steps, and a new step count or rate needs no capture."""

import contextlib
import signal
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance.test_optim_rules import RULES, problem
from tests.optim.test_interrupts import as_tuple, signalled, start, steps_taken

HOSTS = ["numpy", "torch:cpu"]


@dataclass(frozen=True)
class Centred(optim.Rule):
    """No kernel reduces along an axis."""

    lr: float = 0.1

    def init(self, xp, x):
        return xp.zeros_like(x)

    def apply(self, xp, state, x, dx, t):
        total = state + (dx - xp.mean(dx, axis=0) if dx.ndim else dx)
        return total, self.lr * total / t


CASES = {name: rule for name, (rule, _) in RULES.items()} | {
    "global norm": optim.chain(optim.ClipGlobalNorm(1.0), optim.Momentum(0.1)),
    "untraceable": Centred(),
    "untraceable and global norm": optim.chain(optim.ClipGlobalNorm(1.0), Centred()),
    "own schedule": optim.SGD(lambda t: 0.1 if t < 3 else 0.01),
    "scheduled Adafactor": optim.Adafactor(optim.Piecewise([2], [0.1, 0.02])),
}


def compiled_update(inplace):
    return pa.compile(lambda *trees: optim.update(*trees, inplace=inplace))


def captures(step):
    return step._captures.count


def trained(step, rule, params, grads, device, between=lambda state, n: state):
    params = pa.to_device(params, device, dtype="float32", copy=True)
    state = optim.setup(rule, params)
    for n, own in enumerate(grads):
        state, params = step(between(state, n), params, pa.adapt(own, params))
    return state, params


def assert_same_run(ours, eager):
    assert_close(pa.leaves(ours), pa.leaves(eager), atol=2e-6, check_dtype=True, check_device=True)
    for mine, theirs in zip(ours[0].leaves.values(), eager[0].leaves.values(), strict=True):
        assert type(mine["step"]) is int
        assert (mine["step"], mine["rule"]) == (theirs["step"], theirs["rule"])


def check(name, device, inplace):
    step, given = compiled_update(inplace), (CASES[name], *problem(name, 7), device)
    assert_same_run(trained(step, *given), trained(optim.update, *given))
    assert captures(step) == (2 if name == "Accumulate" else 1)  # which has two kernels


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("device", HOSTS)
@pytest.mark.parametrize("name", CASES)
def test_each_rule(name, device, inplace):
    check(name, device, inplace)


@pytest.mark.parametrize("device", ["jax:cpu:0", "mlx"])
@pytest.mark.parametrize(
    ("name", "inplace"), [("Adam-scheduled", True), ("global norm", False), ("untraceable", True)]
)
def test_under_a_librarys_jit(name, device, inplace):
    check(name, device, inplace)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["Adam", "untraceable", "global norm"])
def test_a_new_rate_needs_no_capture(name, inplace):
    def decay(state, n):
        return optim.adjust(state, lr=0.1 / (n + 1))

    step, given = compiled_update(inplace), (CASES[name], *problem(name, 5), "numpy", decay)
    assert_same_run(trained(step, *given), trained(optim.update, *given))
    assert captures(step) == 1


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("device", HOSTS)
def test_freezing_and_thawing(device, inplace):
    def freeze(state, n):
        return optim.freeze(state, "1") if n in (1, 2) else optim.thaw(state)

    given = CASES["Adam"], *problem("Adam", 6), device, freeze
    ours = trained(compiled_update(inplace), *given)
    assert_same_run(ours, trained(optim.update, *given))
    assert [leaf["step"] for leaf in ours[0].leaves.values()] == [6, 4]


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("device", [*HOSTS, "mlx"])
def test_a_tied_model_trains(device, inplace):
    def loss(params, x):
        return pa.namespace(x).sum((x @ params["in"] @ params["out"] + params["bias"]) ** 2)

    def step(state, params, x):
        return optim.update(state, params, pa.value_and_grad(loss)(params, x)[1], inplace=inplace)

    def run(step):
        w, x = np.float32([[1, 2], [-1, 0.5]]), np.float32([[0.5, -1]])
        params, x = pa.to_device(({"in": w, "out": w, "bias": x[0].copy()}, x), device)
        state = optim.setup(CASES["Adam"], params)
        for _ in range(4):
            state, params = step(state, params, x)
        assert params["in"] is params["out"]
        return state, params

    assert_same_run(run(pa.compile(step)), run(step))


@pytest.mark.parametrize("device", HOSTS)
def test_only_a_step_in_place_changes_its_arguments(device):
    state, params, grads = start(device, dict)
    new = compiled_update(False)(state, params, grads)
    assert (steps_taken(*new), steps_taken(state, params)) == (1, 0)
    new = compiled_update(True)(state, params, grads)
    assert (steps_taken(*new), steps_taken(state, params)) == (1, 1)


@pytest.mark.parametrize("name", ["Adam-scheduled", "NAdam"])
def test_a_state_from_a_program_saves_and_resumes(name, tmp_path):
    rule, (params, grads), step = CASES[name], problem(name, 4), compiled_update(True)
    pa.save(tmp_path / "run", trained(step, rule, params, grads[:3], "numpy"))
    run = pa.load(tmp_path / "run", like=trained(step, rule, params, [], "numpy"))
    resumed = step(*run, pa.adapt(grads[3], run[1]))
    assert_same_run(resumed, trained(optim.update, rule, params, grads, "numpy"))
    assert captures(step) == 1


@pytest.mark.parametrize("container", [dict, as_tuple])
@pytest.mark.parametrize("device", HOSTS)
def test_ctrl_c_anywhere_in_a_compiled_step(device, container):
    step = compiled_update(True)

    def run(call):
        state, params, grads = start(device, container)
        with contextlib.suppress(KeyboardInterrupt), signalled(signal.SIGINT, call) as calls:
            state, params = step(state, params, grads)
            sys.setprofile(None)
            assert not 0 <= call < len(calls), "the interrupt was lost"
        return len(calls), steps_taken(state, params)

    run(-1)
    total = run(-1)[0]
    assert {run(call)[1] for call in range(total - 1, 0, -total // 40)} == {0, 1}

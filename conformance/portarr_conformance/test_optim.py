"""`setup` and `update` on trees: ties, dtypes, checks, and changing a state."""

from dataclasses import dataclass

import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr.plugin import dtype_of
from portarr_conformance import assert_close
from portarr_conformance.runners import each_runner

SGD = optim.SGD(lr=0.5)


def on(device, **values):
    return pa.to_device({k: np.array(v, np.float32) for k, v in values.items()}, device)


def test_only_inexact_arrays_with_a_gradient_step(device):
    params = on(device, w=[1, 2], idle=[3], empty=[]) | {"name": "net"}
    params["ids"] = pa.to_device(np.int32([4]), device)
    grads = on(device, w=[2, 2], empty=[]) | {"idle": None}
    state, result = optim.update(optim.setup(SGD, params), params, grads)
    assert_close(result, {"w": [0, 1], "idle": [3], "empty": np.ones(0), "name": "net", "ids": [4]})
    steps = {path: leaf["step"] for path, leaf in state.leaves.items()}
    assert steps == {"w": 1, "idle": 0, "empty": 1}


def test_each_parameter_counts_its_own_steps(device):
    params = on(device, a=[0], b=[0])
    state = optim.setup(optim.SGD(lr=lambda t: t), params)
    state, params = optim.update(state, params, on(device, a=[1]) | {"b": None})
    state, params = optim.update(state, params, on(device, a=[1], b=[1]))
    assert_close(params, {"a": [-3], "b": [-1]})


@pytest.mark.parametrize("inplace", [False, True])
def test_a_tied_parameter_takes_one_step_with_the_sum(device, inplace):
    def step(grads, **options):
        w = on(device, w=[0])["w"]
        state = optim.setup(SGD, [w, w])
        _, result = optim.update(state, [w, w], grads, inplace=inplace, **options)
        assert result[0] is result[1] and len(state.leaves) == 1
        return result[0]

    a, b = on(device, a=[2], b=[4]).values()
    assert_close(step([a, b]), [-3])
    assert_close(step([None, b]), [-2])
    assert_close(step([a, a], tied_grads="once"), [-1])
    assert_close(step([a, a], tied_grads="sum"), [-2])
    with pytest.raises(pa.TieError, match="tied_grads"):
        step([a, a])


def test_without_ties_each_path_goes_its_own_way(device):
    w, a, b = on(device, w=[0], a=[2], b=[4]).values()
    state = optim.setup(SGD, [w, w], ties=False)
    assert_close(optim.update(state, [w, w], [a, b], inplace=True)[1], [[-1], [-2]])


def test_a_tie_that_was_broken_since_setup_raises(device):
    w, other = on(device, w=[0], other=[1]).values()
    with pytest.raises(pa.TieError, match="now differ"):
        optim.update(optim.setup(SGD, [w, w]), [w, other], [other, None])


def test_a_gradient_may_be_a_parameter(device):
    for route in each_runner(device):
        params = on(device, a=[2, 4], b=[8, 16], c=[6, 6])
        state = optim.setup({"a": optim.SGD(lr=0.25), "*": SGD}, params)
        grads = {"a": params["b"], "b": params["a"], "c": params["c"]}
        _, result = optim.update(state, params, grads, inplace=True)
        assert_close(result, {"a": [0, 0], "b": [7, 14], "c": [3, 3]}, note=route)


def test_parameters_keep_their_dtype(device):
    rule = optim.SGD(lr=np.float64(0.5))
    for dtype in {"float64", "int32"} & device.dtypes:
        x, dx = on(device, x=[1, 2])["x"], pa.to_device(np.array([2, 2], dtype), device)
        for route in each_runner(device):
            _, result = optim.update(optim.setup(rule, x), x, dx)
            assert_close(result, np.float32([0, 1]), check_dtype=True, note=route)


def test_state_stays_float32_through_a_cast(device):
    params = on(device, w=[1])
    for half in {"float16", "bfloat16"} & device.dtypes:
        state, cast = pa.to_device((optim.setup(optim.Adam(), params), params), device, dtype=half)
        assert [*map(dtype_of, pa.leaves((state, cast)))] == ["float32", "float32", half]
        assert [*map(dtype_of, pa.leaves(pa.adapt(state, cast)))] == ["float32", "float32"]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"z": np.ones(1, np.float32)}, r"'z' has shape \(1,\) but"),
        ({"z": np.ones((), np.float32)}, "never broadcast"),
        ({"z": np.ones((1, 2), np.float32)}, "never broadcast"),
        ({"z": 1.0}, "'z' must be an array or None"),
        ({}, "nothing at 'z'"),
        ({"z": None, "zz": np.ones(2, np.float32)}, "array at 'zz'"),
    ],
)
def test_a_bad_gradient_raises_with_nothing_written(device, last, message):
    params = on(device, a=[1, 1], z=[1, 1])
    state = optim.setup({"a": optim.Momentum(), "z": optim.Adam()}, params)
    before = pa.to_device((state, params), "numpy", copy=True)
    with pytest.raises(pa.PortarrError, match=message):
        optim.update(state, params, on(device, a=[1, 1]) | pa.to_device(last, device), inplace=True)
    assert_close((state, params), before, rtol=0, atol=0)


def test_adjust_freeze_and_thaw_return_new_states(device):
    params, grads = on(device, weight=[0], bias=[0]), on(device, weight=[1], bias=[1])
    state = optim.setup(SGD, params)
    frozen = optim.freeze(state, lambda path: path.endswith("weight"))
    for changed, expected in [
        (optim.adjust(state, lr=2), [-2, -2]),
        (optim.adjust(state, where="b*", lr=optim.Constant(3)), [-0.5, -3]),
        (frozen, [0, -0.5]),
        (optim.thaw(frozen), [-0.5, -0.5]),
        (state, [-0.5, -0.5]),
    ]:
        result = optim.update(changed, params, grads)[1]
        assert_close([result["weight"], result["bias"]], [[value] for value in expected])


def test_an_adjusted_state_resumes_from_a_checkpoint(device, tmp_path):
    def fresh():
        params = on(device, a=[1, 2], b=[3], c=[4])
        return optim.setup(optim.Adam(optim.Linear(0.1, 10)), params), params

    state, params = fresh()
    grads = on(device, a=[1, -1], b=[2], c=[1])
    state, params = optim.update(state, params, grads)
    state = optim.adjust(state, where="a", lr=optim.Linear(0.3, 5), eps=0.1)
    state = optim.freeze(state, "c")
    pa.save(tmp_path / "run.safetensors", (state, params))
    loaded = pa.load(tmp_path / "run.safetensors", like=fresh())
    assert_close(optim.update(*loaded, grads), optim.update(state, params, grads), rtol=0, atol=0)


@dataclass(frozen=True)
class Centred(optim.Rule):
    """It reduces along an axis, so it cannot be traced; and it writes to its arguments."""

    def init(self, xp, x):
        return xp.zeros_like(x)

    def apply(self, xp, state, x, dx, t):
        dx -= xp.mean(dx, axis=0)
        state += dx
        return state, state


def test_a_rule_that_cannot_be_traced_runs_eagerly_and_says_why(device):
    x, dx = on(device, x=[[0], [0]], dx=[[1], [3]]).values()
    state = optim.setup(Centred(), x)
    route = pa.explain(optim.update, state, x, dx)
    assert route.kind == "generic" and "along an axis" in route.reason
    assert_close(optim.update(state, x, dx)[1], [[1], [-1]])
    assert_close([x, dx, *pa.leaves(state)], [[[0], [0]], [[1], [3]], [[0], [0]]])
    with pa.strict(), pytest.raises(pa.FallbackError, match="Centred cannot be traced"):
        optim.update(state, x, dx)

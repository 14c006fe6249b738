"""What `setup`, `update` and `adjust` accept and refuse, whatever the backend."""

import copy
import pickle
import weakref
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

SGD = optim.SGD(lr=0.5)


def tree(**values):
    return {key: np.array(value, np.float32) for key, value in values.items()}


def adam():
    return optim.setup(optim.Adam(), tree(weight=[1], bias=[1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.Adam(lr=-1), "lr must be finite and at least 0"),
        (lambda: optim.Adam(lr=np.nan), "lr must be"),
        (lambda: optim.Adam(lr="1e-3"), "lr must be a number"),
        (lambda: optim.Adam(betas=(0.9, 1)), r"betas\[1\] must be at least 0 and below 1"),
        (lambda: optim.Adam(betas=0.9), "betas must be 2 numbers"),
        (lambda: optim.Adam(amsgrad="no"), "True or False"),
        (lambda: optim.Lion(weight_decay=-1), "weight_decay"),
        (lambda: optim.SGD(nesterov=True), "needs a momentum"),
        (lambda: optim.RMSprop(alpha=99), "alpha must be from 0 to 1"),
        (lambda: optim.Rprop(step_sizes=(50, 1)), "least, most"),
        (lambda: optim.setup(optim.Adam(optim.Cosine), tree(w=[1])), "function of the step"),
        (lambda: optim.ClipNorm(0), "above 0"),
        (lambda: optim.Accumulate(SGD, 2.5), "an int"),
        (lambda: optim.MixedPrecision(optim.Adam), r"write Adam\(\)"),
        (lambda: optim.chain(), "at least one"),
        (lambda: optim.chain(SGD, None), "argument 2"),
        (lambda: optim.Cosine(0.1, 0), "steps must be"),
        (lambda: optim.Piecewise([5, 2], [1, 2, 3]), "must rise"),
        (lambda: optim.Piecewise([5], [1]), "one more value"),
        (lambda: optim.setup(tree(w=[1]), SGD), r"setup\(rule, params\)"),
        (lambda: optim.setup(SGD, {"ids": np.arange(2)}), "nothing to train"),
        (lambda: optim.setup(optim.Rule(), tree(w=[1])), "must define apply"),
        (lambda: optim.setup(optim.Muon(), tree(b=[1])), "at 'b': Muon takes only matrices"),
        (lambda: optim.setup({"a": SGD}, tree(a=[1], b=[1])), "no rule matches 'b'"),
        (lambda: optim.setup({"*": SGD, "b": SGD}, tree(a=[1], b=[1])), "earlier rule"),
        (lambda: optim.setup(SGD, [w := np.ones((2, 2)), w.T]), "overlap in memory"),
        (lambda: optim.adjust(adam(), l_r=1), "'l_r'; did you mean 'lr'"),
        (lambda: optim.adjust(adam(), lr=-1), "lr must be"),
        (lambda: optim.adjust(adam(), amsgrad=True), "needs state arrays"),
        (lambda: optim.adjust(adam(), where="*.bias", lr=1), "matches no parameter"),
        (lambda: optim.freeze(adam(), ["bias", "wieght"]), "'wieght' matches no"),
        (lambda: optim.thaw(adam(), lambda path: False), "matches no parameter"),
        (lambda: optim.update(tree(w=[1]), adam(), None), "the order is update"),
        (lambda: optim.update(adam(), tree(bias=[1]), None), "state has 'weight'"),
        (lambda: optim.update(adam(), p := tree(weight=[1, 1], bias=[1]), p), "at setup"),
        (lambda: optim.update(adam(), p := tree(weight=[1], bias=[1]), p, tied_grads=1), "'once'"),
        (lambda: optim.update(optim.setup(SGD, x := np.ones(1)), x, 1j * x), "is complex"),
        (
            lambda: optim.update(optim.setup(optim.SGD(lambda t: -t), x := np.ones(1)), x, x),
            "step 1",
        ),
    ],
)
def test_bad_input_raises(call, message):
    with pytest.raises(pa.PortarrError, match=message):
        call()


def test_hyperparameters_become_plain_values():
    rule = optim.Adam(lr=np.float64(0.1), betas=[np.float32(0.5), np.array(0.25)])
    assert rule == optim.Adam(lr=0.1, betas=(0.5, 0.25))
    assert {type(value) for value in (rule.lr, *rule.betas)} == {float}


def test_adjust_reaches_inside_chains_and_wrappers():
    def make(lr, limit):
        return optim.Accumulate(optim.chain(optim.ClipValue(limit), optim.SGD(lr)), 2)

    state = optim.adjust(optim.setup(make(1, 2), tree(w=[1])), lr=3, limit=4)
    assert state.leaves["w"]["rule"] == make(3, 4)


@dataclass
class Layer:
    weight: np.ndarray
    name: str = "layer"


def test_gradients_are_matched_by_path():
    params = {"layers": [Layer(np.float32([0])), Layer(np.float32([0]))], "scale": np.float32([0])}
    state, one, two = optim.setup(SGD, params), np.float32([2]), np.float32([4])
    for grads, expected in [
        ({"scale": one, "layers": ({"weight": two}, None)}, [-2, 0, -1]),
        ({"layers.1.weight": one, "layers.0.weight": two, "scale": None}, [-2, -1, 0]),
        ({"layers": None, "scale": two}, [0, 0, -2]),
        (None, [0, 0, 0]),
    ]:
        assert np.concat(pa.leaves(optim.update(state, params, grads)[1])).tolist() == expected


def test_trees_may_change_their_order_between_steps():
    state, params = optim.setup(SGD, tree(a=[0], b=[0])), tree(a=[0], b=[0])
    state, params = optim.update(state, params, tree(a=[2], b=[4]))
    state, params = optim.update(state, params, tree(b=[4], a=[2]))
    state, params = optim.update(state, dict(reversed(params.items())), tree(b=[4], a=[2]))
    assert_close(params, {"a": [-3], "b": [-6]})
    with pytest.raises(pa.TieError, match="were two at setup"):
        optim.update(state, dict.fromkeys(params, params["a"]), tree(b=[4], a=[2]))


def test_paths_that_print_alike_stay_apart():
    params = {"a.b": np.float32([1]), "a": {"b": np.float32([2])}}
    result = optim.update(optim.setup(SGD, params), params, params)[1]
    assert_close(result, {"a.b": [0.5], "a": {"b": [1]}})


def test_a_0d_parameter_takes_the_scalar_that_numpy_makes_of_its_gradient():
    params = tree(x=2)
    result = optim.update(optim.setup(SGD, params), params, {"x": 2 * params["x"]})[1]["x"]
    assert (type(result), result.dtype, result) == (np.ndarray, np.float32, 0)


def test_a_state_can_be_pickled_and_keeps_no_parameter_alive():
    params = tree(w=[1, 2])
    state = optim.setup(optim.Adam(optim.Warmup(optim.Cosine(0.1, 9), 2)), params)
    state, result = optim.update(state, params, tree(w=[1, -1]))
    gone = weakref.ref(params.pop("w"))
    assert gone() is None
    for twin in (pickle.loads(pickle.dumps(state)), copy.deepcopy(state)):
        assert_close(optim.update(twin, result, result), optim.update(state, result, result))


def test_a_bfloat16_weight_decays_over_a_thousand_steps():
    x, dx = np.ones(1, ml_dtypes.bfloat16), np.zeros(1, ml_dtypes.bfloat16)
    state = optim.setup(optim.MixedPrecision(optim.AdamW(lr=1e-3, weight_decay=0.01)), x)
    for _ in range(1000):
        state, x = optim.update(state, x, dx, inplace=True)
    assert abs(float(x[0]) - 0.99) < 2**-9
    x[0] = 5  # a weight that is set from outside overrules its master copy
    assert optim.update(state, x, dx)[1] == 5


@dataclass(frozen=True)
class ByShape(optim.Rule):
    def apply(self, xp, state, x, dx, t):
        return state, dx - xp.mean(dx) if x.ndim > 1 else dx


def test_a_rule_that_asks_for_shapes_is_still_fused():
    params, grads = tree(a=[[0, 0]], b=[0], c=[[0, 0, 0]]), tree(a=[[1, 3]], b=[1], c=[[0, 0, 3]])
    with pa.strict():
        result = optim.update(optim.setup(ByShape(), params), params, grads)[1]
    assert_close(result, {"a": [[1, -1]], "b": [-1], "c": [[1, 1, -2]]})


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda xp, state, dx: dx, r"must return \(new state, step\)"),
        (lambda xp, state, dx: ((state, state), dx), "keeps its form"),
        (lambda xp, state, dx: (xp.stack([state, state]), dx), r"returned shape \(2, 1\)"),
    ],
)
def test_a_faulty_rule_raises_before_any_kernel_writes(apply, message):
    @dataclass(frozen=True)
    class Faulty(optim.Momentum):
        def apply(self, xp, state, x, dx, t):
            return apply(xp, state, dx)

    params = tree(a=[1], z=[1])
    state = optim.setup({"a": SGD, "z": Faulty()}, params)
    with pytest.raises(pa.PortarrError, match=message):
        optim.update(state, params, tree(a=[1], z=[1]), inplace=True)
    assert_close(params, tree(a=[1], z=[1]))


def test_a_step_is_recorded_once_with_its_caller_and_explain_writes_nothing():
    params = tree(a=[1], b=[1, 2])
    state = optim.setup({"a": SGD, "b": optim.SGD(0.1)}, params)
    assert pa.explain(optim.update, state, params, params, inplace=True).kind == "kernel"
    assert_close(params, tree(a=[1], b=[1, 2]))
    with pa.record() as calls:
        optim.update(state, params, params)
    assert [(c.op, c.kind, c.file) for c in calls] == [("optim.update", "kernel", __file__)]


def test_a_rule_may_use_augmented_operators_but_not_rely_on_the_write():
    @dataclass(frozen=True)
    class Summing(optim.Rule):
        stale: bool

        def init(self, xp, x):
            return (xp.zeros_like(x),)

        def apply(self, xp, state, x, dx, t):
            (total,) = state
            total += dx
            x *= 0
            return (state if self.stale else (total,)), total + x

    x, dx = np.ones(2, np.float32), np.ones(2, np.float32)
    state = optim.setup(Summing(stale=False), x)
    with pa.strict():
        for _ in range(3):
            state, x = optim.update(state, x, dx)
    assert x.tolist() == [-5, -5]
    with pytest.raises(pa.ArgumentError, match="by another name"):
        optim.update(optim.adjust(state, stale=True), x, dx)


def test_a_state_keeps_up_with_parameters_that_were_stepped_in_place():
    params, grads = tree(w=[1]), tree(w=[1])
    state = optim.setup(optim.Adam(lr=0.1), params)
    for _ in range(5):
        optim.update(state, params, grads, inplace=True)
    assert_close(params["w"], [0.5])


def test_a_warmup_of_no_steps_is_its_rate():
    assert [optim.Warmup(0.1, 0)(t) for t in (0, 1, 2)] == [0.1] * 3
    assert [optim.Warmup(optim.Linear(1.0, 2), 0)(t) for t in (1, 2, 3)] == [1, 0.5, 0]


def test_setup_warns_of_a_numpy_scalar():
    params = {"w": np.ones(1), "a": np.float64(1), "b": ml_dtypes.bfloat16(1), "n": np.int8(1)}
    with pytest.warns(pa.LeftBehindWarning, match="at 'a', 'b' is not an array"):
        assert list(optim.setup(SGD, params).leaves) == ["w"]


@pytest.mark.parametrize("rule", [optim.Adam(), optim.Adafactor(), optim.NAdam()])
@pytest.mark.parametrize("shape", [(5,), (1,), (), (1, 2, 3)])
def test_state_of_the_wrong_shape_is_named(rule, shape):
    params = {name: np.ones((2, 3), np.float32) for name in "abc"}
    state = pa.fmap_with_path(
        lambda path, x: np.ones(shape, np.float32) if "b" in path.keys and x.ndim else x,
        optim.setup(rule, params),
    )
    with pytest.raises(pa.ArgumentError, match=r"state at 'b' has shape .* keeps \(2, "):
        optim.update(state, params, pa.fmap(np.ones_like, params), inplace=True)
    assert all((x == 1).all() for x in params.values())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("device", ["numpy", "torch"])
@pytest.mark.parametrize("view", [slice(4), slice(2, 6)])
def test_parameters_that_come_to_share_memory_are_refused(view, device, steps, inplace):
    whole = pa.to_device(np.zeros(6, np.float32), device)
    params = {"a": whole[:4], "b": whole[:4] + 0}
    state, grads = optim.setup(SGD, params), pa.fmap(lambda x: x + 0, params)
    for _ in range(steps):
        state, params = optim.update(state, params, grads, inplace=inplace)
    params["a"] = whole[:4] if not inplace else params["a"]
    if device == "torch":
        params["b"].data = whole[view]
    else:
        del params["b"]  # so that the view may get its `id`
        params["b"] = whole[view]
    for _ in range(2):
        with pytest.raises(pa.TieError, match="'a' and 'b'"):
            optim.update(state, params, pa.fmap(lambda x: x + 1, grads), inplace=inplace)
    assert not whole.any()


def test_too_many_paths_are_refused():
    params = x = np.ones(1)
    for _ in range(40):
        params = [params, params]
    state = optim.setup(SGD, x)
    for call, *args in [
        (optim.setup, SGD, params),
        (optim.update, state, params, x),
        (optim.update, state, x, params),
    ]:
        with pytest.raises(pa.TreeError, match="1,000,000 paths"):
            call(*args)


@pytest.mark.parametrize("update", [optim.update, pa.compile(optim.update)])
def test_none_for_a_rule_freezes_with_no_state(update, tmp_path):
    params, grads = ({"base": np.ones(3), "adapter": np.ones(2)} for _ in range(2))
    state = optim.setup({"adapter": optim.Momentum(0.5), "*": None}, params)
    assert [x.shape for x in pa.leaves(state)] == [(2,)]
    pa.save(tmp_path / "state.safetensors", state)
    state = pa.load(tmp_path / "state.safetensors", like=state)
    state = optim.adjust(optim.thaw(optim.freeze(state)), lr=0.25, momentum=0.5)
    new = update(state, params, grads)[1]
    assert new["base"].tolist() == [1] * 3 and new["adapter"].tolist() == [0.75] * 2
    with pytest.raises(pa.ArgumentError, match="'base' was set up with None"):
        optim.thaw(state, "base")

"""A run that is saved and loaded goes on to the same numbers."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close


@dataclasses.dataclass
class Run:
    params: dict
    state: object
    rng: np.random.Generator


def start(device):
    w = np.linspace(-1, 1, 6, dtype=np.float32).reshape(2, 3)
    params = pa.to_device({"embed": w, "head": w, "bias": w[0] + 1, "scale": w[1] * 2}, device)
    return Run(params, optim.setup(optim.Adam(lr=0.1), params), np.random.default_rng(0))


def step(run):
    def noise(x):
        return pa.adapt(run.rng.standard_normal(x.shape), like=x)

    grads = pa.fmap(noise, run.params, ties=False)
    state, params = optim.update(run.state, run.params, grads)
    return Run(params, state, run.rng)


def two_steps(device):
    run = step(step(start(device)))
    run.state = optim.freeze(optim.adjust(run.state, lr=0.03, betas=(0.8, 0.99)), "scale")
    return run


def check_next_step(resumed, device):
    assert pa.device_of(resumed) == device
    assert resumed.params["embed"] is resumed.params["head"]
    assert_close(step(resumed).params, step(two_steps("numpy")).params, rtol=1e-6, atol=1e-6)


DEVICES = ["numpy", "torch:cpu", "mlx", "jax:cpu:0"]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(DEVICES, repeat=2)))
def test_resume_on_any_backend(source, target, tmp_path):
    pa.save(tmp_path / "run", two_steps(source))
    check_next_step(pa.load(tmp_path / "run", start(target)), target)
    check_next_step(pa.load(tmp_path / "run", start(source), device=target), target)


def test_format_version_1_opens():
    """The file holds `[two_steps("numpy"), values]`. It is never written again."""
    file = Path(__file__).with_name("version-1.safetensors")
    run, values = pa.load(file, [start("numpy"), {"z": np.zeros(1, complex)}])
    check_next_step(run, "numpy")
    assert values.pop("z").tolist() == [1 + 2j]
    assert values == {"plain": (None, True, 2**70, 0.1, 1j, "é", b"\0"), 7: [{1}, np.int8(3)]}


def every_rule(steps):
    """A parameter and a state for each rule and schedule of the release that wrote version 1."""
    names = "LAMB LARS SGD AMSGrad AdaBelief Adadelta Adafactor Adagrad Adam AdamW Adamax Lion"
    names += " Momentum Muon NAdam Nesterov OAdam RAdam RMSprop Rprop SignDecay WeightDecay Yogi"
    rules = {name: getattr(optim, name)() for name in names.split()}
    clips = optim.ClipGlobalNorm(1.0), optim.ClipNorm(0.9), optim.ClipValue(0.3)
    rules["chain"] = optim.chain(*clips, optim.SGD(optim.Warmup(optim.Cosine(0.1, 9), 2), 0.9))
    rules["Accumulate"] = optim.Accumulate(optim.Adam(optim.Linear(0.1, 9)), 2)
    rules["MixedPrecision"] = optim.MixedPrecision(optim.Adam(optim.Exponential(0.1, 0.9)))
    rules["centred"] = optim.RMSprop(optim.Piecewise([2], [0.1, 0.2]), momentum=0.5, centered=True)
    rules["constant"] = optim.Lion(optim.Constant(0.1))
    params = {name: np.linspace(-1, 2, 6).reshape(2, 3) for name in rules}
    run = optim.setup(rules, params), params
    for _ in range(steps):
        run = optim.update(*run, pa.fmap(np.cos, run[1]))
    return run


def test_every_rules_state_of_version_1_opens():
    """The file holds `every_rule(3)`, and the parameters that the release made of it next."""
    file = Path(__file__).with_name("version-1-rules.safetensors")
    run, expected = pa.load(file, [every_rule(0), every_rule(0)[1]])
    assert {leaf["step"] for leaf in run[0].leaves.values()} == {3}
    assert_close(optim.update(*run, pa.fmap(np.cos, run[1]))[1], expected, rtol=1e-9)


class Moments(NamedTuple):
    mean: object


class Named(optim.SGD):
    def init(self, xp, x):
        return Moments(xp.zeros_like(x))

    def apply(self, xp, state, x, dx, t):
        return Moments(state.mean + dx), self.lr * state.mean / t


def torch_run(make, steps):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    model[0].weight.requires_grad_(False)  # which then has no state
    optimizer = make(model.parameters())
    run = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(steps):
        torch_step(*run)
    return run


def torch_step(model, optimizer, scheduler):
    def loss():
        optimizer.zero_grad()
        (value := model(torch.ones(2)).square().sum()).backward()
        return value

    optimizer.step(loss)
    scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "make",
    [
        *(torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adagrad, torch.optim.Adafactor),
        lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
        lambda params: torch.optim.LBFGS(params, 0.1, max_iter=2),
        lambda params: optim.as_torch(optim.Adam(0.1), params),
        lambda params: optim.as_torch(Named(0.1), params),
    ],
)
def test_resuming_into_a_torch_optimiser_that_has_not_stepped(make, tmp_path):
    run, like = torch_run(make, 2), torch_run(make, 0)
    before = len(like[1].state)
    pa.save(tmp_path / "run", run)
    resumed = pa.load(tmp_path / "run", like)
    assert resumed[2].optimizer is resumed[1] and len(like[1].state) == before
    for _ in range(2):
        assert_close(torch_step(*resumed), torch_step(*run), rtol=0, atol=0)


def test_resuming_into_the_state_dicts_of_such_an_optimiser(tmp_path):
    run, fresh = torch_run(torch.optim.Adam, 2), torch_run(torch.optim.Adam, 0)
    pa.save(tmp_path / "run", [part.state_dict() for part in run])
    loaded = pa.load(tmp_path / "run", [part.state_dict() for part in fresh])
    for part, saved in zip(fresh, loaded, strict=True):
        part.load_state_dict(saved)
    assert_close(torch_step(*fresh), torch_step(*run), rtol=0, atol=0)


def test_loaded_step_counts_stay_on_the_host_and_fit_only_their_optimiser(tmp_path):
    pa.save(tmp_path / "run", torch_run(torch.optim.Adam, 2))
    optimizer = pa.load(tmp_path / "run", torch_run(torch.optim.Adam, 0), device="torch:meta")[1]
    found = [(own["step"].item(), own["exp_avg"].is_meta) for own in optimizer.state.values()]
    assert found == [(2, True)] * 3
    with pytest.raises(pa.CheckpointError, match="same kind of optimiser"):
        pa.load(tmp_path / "run", torch_run(torch.optim.RAdam, 0))


def jax_run():
    params = {"w": jax.numpy.arange(6.0).reshape(2, 3)}
    states = optim.setup(optim.Adam(0.1), params), optax.adam(0.1).init(params)
    return *states, params, jax.random.key(3)


def test_resuming_into_shapes_alone(tmp_path):
    state, theirs, params, key = jax_run()
    state, params = optim.update(state, params, params)
    run = state, optax.adam(0.1).update(params, theirs)[1], params, jax.random.fold_in(key, 1)
    pa.save(tmp_path / "run", run)
    loaded = pa.load(tmp_path / "run", jax.eval_shape(jax_run))
    assert loaded[3] == run[3] and loaded[0].leaves["w"]["step"] == 1
    assert_close(loaded[1:3], run[1:3], rtol=0, atol=0)
    assert_close(optim.update(loaded[0], loaded[2], params), optim.update(state, params, params))


def test_a_description_gives_its_shape_and_sharding(tmp_path):
    pa.save(tmp_path / "run", {"w": np.ones(4, np.float32)})
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    like = {"w": jax.ShapeDtypeStruct((4,), np.float32, sharding=sharding)}
    assert pa.load(tmp_path / "run", like)["w"].sharding == sharding
    assert pa.device_of(pa.load(tmp_path / "run", like, device="torch")) == "torch:cpu"
    with pytest.raises(pa.CheckpointError, match=r"'w' has shape \(4,\) in the file and \(5,\)"):
        pa.load(tmp_path / "run", {"w": jax.ShapeDtypeStruct((5,), np.float32)})

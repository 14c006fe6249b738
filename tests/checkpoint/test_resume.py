"""A run that is saved and loaded goes on to the same numbers."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest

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

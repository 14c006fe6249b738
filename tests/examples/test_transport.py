"""The example library, installed from its wheel, against each caller's own version of it."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import mlx.core as mx
import numpy as np
import pytest

from portarr_conformance import assert_close

SOURCE = Path(__file__).parents[2] / "examples/entropic-transport"
PIP = [sys.executable, "-m", "pip", "--quiet"]
X, Y, WEIGHTS = (
    np.random.default_rng(0).normal(size=size).astype(np.float32) / 2
    for size in [(5, 2), (7, 2), (5, 7)]
)
STRENGTH, STEPS = 0.5, 40


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """The folder in which the wheel is installed."""
    folder = tmp_path_factory.mktemp("transport")
    source = shutil.copytree(SOURCE, folder / "source")  # a build leaves files beside its source
    offline = "--no-deps", "--no-index"
    subprocess.run(
        [*PIP, "wheel", *offline, "--no-build-isolation", source], cwd=folder, check=True
    )
    (wheel,) = folder.glob("*.whl")
    subprocess.run([*PIP, "install", *offline, "--target", folder / "site", wheel], check=True)
    return folder / "site"


@pytest.fixture
def transport(target):
    """The installed function, which has never been called."""
    assert (target / "entropic_transport/py.typed").exists()
    spec = importlib.util.spec_from_file_location(
        "installed", target / "entropic_transport/__init__.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.transport


def test_from_numpy(transport):
    distances = ((X[:, None] - Y) ** 2).sum(-1).astype(float)
    kernel, v = np.exp(-distances / STRENGTH), np.ones(7)
    for _ in range(STEPS):
        u = 1 / 5 / (kernel @ v)
        v = 1 / 7 / (u @ kernel)
    plan = u[:, None] * kernel * v
    cost = np.sum(plan * (distances + STRENGTH * np.log(35 * plan)))
    found = transport(X, Y, STRENGTH)
    assert_close((found.cost, found.plan), (cost, plan), rtol=1e-4)
    assert found.error < 1e-4 < transport(X, Y, 1e-5).error
    with pytest.raises(ValueError, match="strength must be positive"):
        transport(X, Y, 0.0)
    with pytest.raises(ValueError, match=r"not \(5, 2\) and \(7, 1\)"):
        transport(X, Y[:, :1])


IN_TORCH = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import entropic_transport
assert entropic_transport.__file__.startswith(sys.argv[1])

def by_hand(x, y, strength):
    distances = torch.cdist(x, y) ** 2
    kernel, v = torch.exp(-distances / strength), torch.ones(len(y))
    for _ in range(40):
        u = 1 / len(x) / (kernel @ v)
        v = 1 / len(y) / (u @ kernel)
    plan = u[:, None] * kernel * v
    return torch.sum(plan * (distances + strength * torch.log(plan * plan.numel()))), plan

class Matching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Linear(3, 2, bias=False)

    def forward(self, solve, x, y):
        cost, plan, *_ = solve(self.embed(x), y, strength=0.5)
        return cost, plan @ y

def with_gradient(model, solve):
    cost, moved = model(solve, x, y)
    return cost, moved, torch.autograd.grad(cost + moved.square().sum(), model.embed.weight)

torch.manual_seed(0)
model, x, y = Matching(), torch.randn(5, 3) / 2, torch.randn(7, 2) / 2
found = with_gradient(torch.compile(model, fullgraph=True), entropic_transport.transport)
torch.testing.assert_close(found, with_gradient(model, by_hand), rtol=1e-3, atol=1e-5)
"""


def test_from_a_torch_module_under_inductor(target):
    """In a new process, so that torch's compiler is the first to meet portarr."""
    env = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}  # or it builds C++ to probe the CPU
    command = sys.executable, "-c", IN_TORCH, target
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_from_jax_under_jit_and_grad(transport):
    jnp = jax.numpy

    def by_hand(x, y, strength):
        distances = ((x[:, None] - y) ** 2).sum(-1)
        kernel = jnp.exp(-distances / strength)
        v = jax.lax.fori_loop(
            0, STEPS, lambda _, v: 5 / 7 / (1 / (kernel @ v) @ kernel), jnp.ones(7)
        )
        plan = (1 / 5 / (kernel @ v))[:, None] * kernel * v
        return jnp.sum(plan * (distances + strength * jnp.log(35 * plan))), plan

    def gradients(solve):
        def loss(x, y, strength):
            cost, plan, *_ = solve(x, y, strength)
            return cost + jnp.sum(plan * WEIGHTS)

        return jax.jit(jax.grad(loss, (0, 1, 2)))(X, Y, STRENGTH)

    assert_close(gradients(transport), gradients(by_hand), rtol=1e-3, atol=1e-5)


def test_from_mlx_under_grad(transport):
    def by_hand(x, y, strength):
        distances = mx.square(x[:, None] - y).sum(-1)
        kernel, v = mx.exp(-distances / strength), mx.ones(7)
        for _ in range(STEPS):
            u = 1 / 5 / (kernel @ v)
            v = 1 / 7 / (u @ kernel)
        plan = u[:, None] * kernel * v
        return mx.sum(plan * (distances + strength * mx.log(35 * plan))), plan

    def with_gradient(solve):
        def loss(x):
            cost, plan, *_ = solve(x, mx.array(Y), STRENGTH)
            return cost + mx.sum(plan * mx.array(WEIGHTS))

        return mx.value_and_grad(loss)(mx.array(X))

    assert_close(with_gradient(transport), with_gradient(by_hand), rtol=1e-3, atol=1e-5)

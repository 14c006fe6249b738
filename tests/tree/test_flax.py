"""flax.nnx's models, against flax's own transformations."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

X = np.linspace(-1, 2, 12, dtype=np.float32).reshape(4, 3) ** 2


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.linear = nnx.Linear(3, 3, rngs=rngs)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.3, rngs=rngs)
        self.offset = jnp.ones(3)

    def __call__(self, x):
        return self.drop(self.norm(self.linear(x))) + self.offset


def loss(model):
    return jnp.sum(model(X) ** 3)


def numbers(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngKey)))


def step(state, model):
    value, grads = pa.value_and_grad(loss)(model)
    return value, *optim.update(state, model, grads)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_only_params_train_and_statistics_keep_running(wrap):
    ours, theirs, run = Net(), Net(), wrap(step)
    state = optim.setup(optim.SGD(0.01), ours)
    trained = {path.rpartition(".")[0] for path in state.leaves}
    assert trained == {"linear.kernel", "linear.bias", "norm.scale", "norm.bias"}
    optimizer = nnx.Optimizer(theirs, optax.sgd(0.01), wrt=nnx.Param)
    for _ in range(3):
        value, state, ours = run(state, ours)
        expected, grads = nnx.value_and_grad(loss)(theirs)
        optimizer.update(theirs, grads)
        assert_close([value, numbers(ours)], [expected, numbers(theirs)], rtol=1e-4, atol=1e-5)


def test_a_model_met_before_any_array():
    script = """
import portarr as pa
from flax import nnx
print(len(pa.optim.setup(pa.optim.SGD(), nnx.BatchNorm(3, rngs=nnx.Rngs(0))).leaves))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "2\n", run.stderr


@pytest.mark.parametrize("make", [lambda: Net(1), lambda: nnx.eval_shape(lambda: Net(1))])
def test_a_loaded_model_goes_on_as_the_saved_one_does(tmp_path, make):
    model = Net()
    loss(model)
    pa.save(tmp_path / "net", model)
    loaded = pa.load(tmp_path / "net", make())
    assert_close([loss(loaded), numbers(loaded)], [loss(model), numbers(model)], rtol=0, atol=0)

"""`value_and_grad` and `vmap` of a compiled function itself, which are compiled with it."""

import dataclasses
import gc
import inspect
import weakref

import numpy as np
import pytest
import torch

import portarr as pa
from portarr.batching.batch import Batch
from portarr.grad.tape import Tape
from portarr_conformance import assert_close

W, X = np.float32([1, 2]), np.float32([[3, 4], [5, 6]])


def loss(w, x, scale=1.0):
    return scale * pa.namespace(w).sum((x @ w) ** 2)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu:0", "mlx"])
def test_a_warm_call_opens_no_tape_and_no_batch(device, monkeypatch):
    f, (w, x) = pa.compile(loss), pa.to_device((W, X), device)
    for scale in (1.0, 2.0):
        found = pa.value_and_grad(f)(w, x, scale=scale)
        assert_close(found, (scale * 410, 2 * scale * X.T @ X @ W))
        assert_close(pa.vmap(f, [None, 0])(w, x, scale=scale), [scale * 121, scale * 289])
        assert_close(pa.vmap(f, (0, None))(x, w, scale=scale), [scale * 121, scale * 289])
        for interpreter in (Tape, Batch):
            monkeypatch.setattr(interpreter, "__init__", None)


def test_a_change_to_what_it_reads_or_to_its_object_is_followed():
    @dataclasses.dataclass
    class Model:
        x: np.ndarray

        @pa.compile
        def loss(self, w):
            return factor * (self.x * w).sum()

    model = Model(W.copy())
    gradient = pa.value_and_grad(model.loss)
    for factor in (1, 1, 3):
        model.x += 1
        assert_close(gradient(W)[1], factor * model.x)
        assert_close(pa.value_and_grad(Model(-W).loss)(W)[1], factor * -W)


def test_a_rule_that_needs_real_arrays_still_gets_them(counted):
    passed = pa.op(lambda x: x + 0)
    passed.gradient(lambda dy, y, x: (dy * float(x[0]),))
    f, captures = counted(lambda x: passed(x).sum()), []
    for value in (2, 3, 4):
        assert_close(pa.value_and_grad(f)(np.float32([value]))[1], [value])
        captures.append(len(f.captures))
    assert captures[0] == captures[-1]


def test_torchs_parameters_give_results_outside_its_graph():
    f, x = pa.compile(loss), torch.tensor(X)
    for w in (torch.tensor(W), torch.nn.Parameter(torch.tensor(W))):
        value, grad = pa.value_and_grad(f)(w, x)
        assert (value.numpy(), grad.numpy().tolist()) == (410, (2 * X.T @ X @ W).tolist())


def test_a_float_among_the_parameters_has_no_gradient():
    def f(params):
        return loss(params["w"], X, params["scale"])

    for gradient in (pa.value_and_grad(pa.compile(f)), pa.compile(pa.value_and_grad(f))):
        grads = gradient({"w": W, "scale": 2.0, "count": 3})[1]
        assert (grads["scale"], grads["count"]) == (None, 3)


def test_errors_and_the_signature_are_the_transformations_own():
    f = pa.compile(lambda w, x: x @ w)
    with pytest.raises(pa.GradientError, match="scalar loss"):
        pa.value_and_grad(f)(W, X)
    with pytest.raises(pa.ArgumentError, match="one size"):
        pa.vmap(f)(W, X[:1])
    assert [*inspect.signature(pa.vmap(f)).parameters] == ["w", "x"]


def test_its_programs_go_with_the_function():
    shift = np.ones(2, np.float32)
    f = pa.compile(lambda w, shift=shift: (w * shift).sum())
    assert_close(pa.value_and_grad(f)(W)[1], [1, 1])
    reference = weakref.ref(shift)
    del f, shift
    gc.collect()
    assert reference() is None

"""The functions that portarr corrects still work with their own library's tools."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

X = np.random.default_rng(0).normal(size=(4, 3)).astype("float32")


@pytest.mark.parametrize(
    "name", ["argsort", "cumulative_sum", "matmul", "prod", "sort", "take", "take_along_axis"]
)
def test_torch_functions_can_be_pickled(name):
    function = getattr(pa.namespace(torch.ones(1)), name)
    assert pickle.loads(pickle.dumps(function)) is function


def test_torch_fx_follows_them():
    xp = pa.namespace(torch.ones(1))
    traced = torch.fx.symbolic_trace(lambda x: (xp.sort(x, axis=0), xp.argsort(x, axis=0)))
    values, order = traced(torch.tensor(X))
    assert_close(values, np.sort(X, axis=0))
    assert order.tolist() == np.argsort(X, axis=0).tolist()


def test_jit_finds_a_products_static_arguments_by_name():
    x = jnp.asarray(X)
    tensordot = jax.jit(pa.namespace(x).tensordot, static_argnames="axes")
    assert_close(tensordot(x, x.T, 1), X @ X.T)


def test_qr_keeps_the_modes_and_result_that_jax_has():
    x = jnp.asarray(X)
    qr = pa.namespace(x).linalg.qr
    assert type(qr(x)) is type(jnp.linalg.qr(x))
    assert_close(qr(x, mode="r"), np.linalg.qr(X, mode="r"))

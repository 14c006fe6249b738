"""`compile`, derivatives and `vmap` on Dask add to the graph, and compute nothing."""

import dask.array as da
import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

W, X = (np.random.default_rng(n).normal(size=(n, 4)) for n in (4, 6))


def loss(w, x):
    xp = pa.namespace(x)
    return xp.mean(pa.softmax(xp.tanh(pa.linear(x, w)))[::-1, :] ** 2)


def step(w, x):
    state = optim.setup(optim.Adam(0.1), w)
    return optim.update(state, w, pa.value_and_grad(loss)(w, x)[1])[1]


def recurrent(w, x):
    return pa.scan(lambda h, row: (pa.namespace(h).tanh(h @ w + row), h), w[0, :], x)


PROGRAMS = {
    "gradient": pa.value_and_grad(loss),
    "step": step,
    "scan": recurrent,
    "lookup": lambda w, x: pa.embedding(w, pa.namespace(x).argmax(x, axis=1)),
    "jvp": lambda w, x: pa.jvp(lambda w: loss(w, x), w, w),
    "vmap": pa.vmap(lambda w, row: pa.namespace(w).sin(w @ row), (None, 0)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_compiled_function_stays_lazy(name, lazily):
    found = lazily(pa.compile(PROGRAMS[name]), da.from_array(W), da.from_array(X, (2, 4)))
    assert all(isinstance(y, da.Array) for y in pa.leaves(found))
    assert_close(found, PROGRAMS[name](W, X))


def test_each_call_keeps_its_own_chunks_and_its_own_float(lazily):
    scaled = pa.compile(lambda x, a: pa.relu(x * a) + 1)
    for rows, a in (2, 2.0), (3, -1.0):
        x = da.from_array(X, (rows, 4))
        found = lazily(scaled, x, a)
        assert found.chunks == x.chunks
        assert_close(found, np.maximum(X * a, 0) + 1)


def test_an_index_out_of_range_is_no_plausible_number(lazily):
    found = lazily(pa.compile(pa.embedding), da.from_array(W), da.from_array(np.array([1, 9])))
    with pytest.raises(IndexError):
        found.compute()


def test_a_loop_and_a_branch_compute_their_tests_and_give_lazy_results():
    @pa.compile
    def f(x):
        grown = pa.while_loop(lambda x: pa.namespace(x).sum(x) < 10, lambda x: 2 * x, x)
        return pa.cond(x[0] > 1, lambda: grown, lambda: -grown)

    found = f(da.ones(2))
    assert isinstance(found, da.Array)
    assert_close(found, np.full(2, -8.0))

"""int32 in kernels, against eager NumPy."""

import numpy as np
import pytest

import portarr as pa
from portarr.fusion import Compiler, evaluate
from portarr.fusion.compiler import compilers
from portarr.plugin import backend_of
from portarr_conformance import assert_close
from tests.fusion.integers import integer_grid, on_integers

EXACTLY = {"rtol": 0, "atol": 0, "check_dtype": True}


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax", "dask"])
def test_every_operation_on_awkward_values(device):
    host = integer_grid()
    with pa.strict():
        found = pa.fuse(on_integers)(*pa.to_device(host, device))
    assert_close(found, on_integers(np, *host), **EXACTLY)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda xp, a: a // 3, "of int32"),
        (lambda xp, a: a / 3 > 5592405.5, "other numbers"),
        (lambda xp, a: a - xp.max(a), "no max of int32"),
        (lambda xp, a: xp.astype(a, xp.int64) << 20, "casts to int64"),
    ],
)
def test_what_a_kernel_would_get_wrong_runs_eagerly(f, reason):
    a = np.int32([2**24 + 1, -7])
    assert reason in pa.explain(pa.fuse(f), a).reason
    assert_close(pa.fuse(f)(a), f(np, a), **EXACTLY)


def test_gradients_and_batches_pass_by_integers():
    f = pa.fuse(lambda xp, x, n: x * (n * 3 & 7))
    x, n = np.ones((2, 3), np.float32), np.arange(6, dtype=np.int32).reshape(2, 3)
    expected = (n * 3 & 7).astype(np.float32)
    with pa.strict():
        assert_close(pa.value_and_grad(lambda x: f(x, n).sum())(x)[1], expected, **EXACTLY)
        assert_close(pa.vmap(f)(x, n), expected, **EXACTLY)


def hashed(ids, salt, x):
    xp = pa.namespace(ids)
    mixed = (ids ^ salt) * 0x2C1B3C6D
    mixed = (mixed ^ (mixed >> 15)) & 0xFFFF
    return mixed, xp.tanh(xp.astype(mixed, xp.float32) * x) * x + x


def large():
    ids = np.arange(300 * 256, dtype=np.int32).reshape(300, 256)
    return ids, ids[:, :1] * 977, np.full(ids.shape, 1e-4, np.float32)


def test_a_program_fuses_integers_with_their_neighbours():
    args, compiled = large(), pa.compile(hashed)
    assert len(compiled.program(*args).nodes) == 1
    found, expected = compiled(*args), hashed(*args)
    assert_close(found[0], expected[0], **EXACTLY)
    assert_close(found[1], expected[1], check_dtype=True)


def test_a_compiler_gets_no_integers_unless_it_lists_them(monkeypatch):
    seen = set()

    class Floats(Compiler):
        name = "floats"
        broadcasts = True

        def run(self, launches):
            ((graph, row, scalars),) = [(x.graph, x.columns, x.scalars) for x in launches]
            seen.update(node.op for node in graph.nodes)
            row, scalars = [x for (x,) in row], [*np.float32(scalars)]
            return [[[y] for y in evaluate(graph, backend_of(row[0]), row, scalars)]]

    args, key = large(), pa.random.key(0)
    expected = hashed(*args), pa.dropout(args[2], 0.5, key)
    monkeypatch.setitem(compilers, "numpy", [Floats()])
    assert_close((pa.compile(hashed)(*args), pa.dropout(args[2], 0.5, key)), expected)
    assert "it has no int_" in pa.explain(pa.random.normal, key, 3).reason
    assert seen == {"input", "multiply", "tanh", "add"}

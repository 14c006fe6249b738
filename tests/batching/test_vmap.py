"""`vmap` against a loop, and against torch.func."""

import itertools

import numpy as np
import pytest

import portarr as pa
from benchmarks.by_hand import in_torch
from examples import digits
from portarr_conformance import assert_close
from portarr_conformance.test_standard import EVERYTHING, computed
from portarr_conformance.test_transformations import STATIC, examples

X = np.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize("name", [name for name in STATIC if len(EVERYTHING[name][1]) > 1])
def test_any_of_the_arguments_may_be_shared(name):
    batch = examples(name)
    for axes in itertools.product((None, -1), repeat=len(batch)):
        if -1 in axes:
            pairs = list(zip(axes, batch, strict=True))
            rows = [computed(name, [x[i if own else 0, ...] for own, x in pairs]) for i in (0, 1)]
            given = [np.moveaxis(x, 0, -1) if own else x[0, ...] for own, x in pairs]
            found = pa.vmap(lambda *arrays: computed(name, arrays), axes)(*given)
            assert_close(found, [*map(np.stack, zip(*rows, strict=True))], atol=1e-9)


def test_indices_may_be_mapped(device):
    def f(x, i):
        y = x + 0
        y[i] = -1
        return x[i], pa.embedding(x, i), pa.cross_entropy(x[:1, :], i[None]), y

    ids = np.int32([1, 0, 1])
    expected = [*map(np.stack, zip(*(f(X, ids[n, ...]) for n in range(3)), strict=True))]
    found = pa.vmap(f, (None, 0))(*pa.to_device((X.astype("float32"), ids), device))
    assert_close(list(found), expected)


def test_axes_trees_and_ties():
    def f(tree, scale, *, shift):
        assert tree["a"] is tree["b"]
        y = tree["a"] * scale + shift
        return {"y": y, "again": y}, scale * 2, shift

    ys, doubled, shifts = pa.vmap(f, (1, None), (-1, None, 0))(
        {"a": X, "b": X}, X[:, 0], shift=X[0, :1]
    )
    assert ys["y"] is ys["again"]
    assert_close((ys["y"], doubled, shifts), (X * X[:, :1], 2 * X[:, 0], np.zeros((3, 1))))


def test_it_nests_and_takes_an_empty_batch():
    outer = pa.vmap(pa.vmap(lambda a, b: a * b, (None, 0)), (0, None))
    assert_close(outer(X[0], X[1]), np.outer(X[0], X[1]))
    assert pa.vmap(lambda x: pa.softmax(x).sum())(X[:0]).shape == (0,)


def test_gradients_for_each_example_are_torch_funcs():
    params = digits.new_run("numpy").params
    images, labels = (x[:5, None] for x in digits.dataset()[0])
    each = pa.vmap(pa.value_and_grad(digits.loss), (None, 0, 0))
    expected = in_torch.per_example(
        *pa.to_device((params, images, labels.astype(int)), "torch:cpu")
    )
    for f in each, pa.compile(each):
        with pa.strict():
            assert_close(f(params, images, labels)[1], expected, atol=1e-5, rtol=1e-4)


def test_an_operation_with_no_rule_is_a_generic_route():
    @pa.op
    def double(x):
        return x * 2

    double.register("numpy")(lambda x: x + x)
    assert_close(pa.vmap(double)(X), 2 * X)
    with pytest.raises(pa.FallbackError, match="no batching rule"), pa.strict():
        pa.vmap(double)(X)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: pa.vmap(len)({"a": X, "b": X.T}), pa.ArgumentError, "2 in .*'a' and 3 in .*'b'"),
        (lambda: pa.vmap(abs, 2)(X), pa.ArgumentError, "no axis 2"),
        (lambda: pa.vmap(abs, (0, 0))(X), pa.ArgumentError, "2 entries"),
        (lambda: pa.vmap(abs, None)(X), pa.ArgumentError, "no array to map"),
        (lambda: pa.vmap(abs, 0, None)(X), pa.ArgumentError, "depends on the batch"),
        (lambda: pa.vmap(abs, 0, 2)(X), pa.ArgumentError, "out_axes has 2"),
        (lambda: pa.vmap(abs, "0"), pa.ArgumentTypeError, "in_axes"),
        (lambda: pa.vmap(lambda x: x if x[0] else -x)(X), pa.TraceError, "portarr.cond"),
        (lambda: pa.vmap(lambda x: x[x > 1])(X), pa.TraceError, "where"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()

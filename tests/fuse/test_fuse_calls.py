"""A fused function means the same as a kernel, as eager code and on the tape."""

import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim


@pa.fuse
def doubled(xp, x):
    x *= 2
    return x


@pytest.mark.parametrize(
    "x", [np.ones(2, np.float32), np.ones(2, np.int32), torch.ones(2, requires_grad=True)]
)
def test_arguments_are_never_written(x):
    assert (doubled(x).tolist(), x.tolist()) == ([2, 2], [1, 1])


def test_a_write_seen_by_another_name_raises_and_one_to_a_copy_does_not():
    @pa.fuse
    def f(xp, x, copy):
        y = xp.asarray(x, copy=copy)
        y += 1
        return x * y

    assert f(np.full(2, 3.0), True).tolist() == [12, 12]
    with pytest.raises(pa.ArgumentError, match="by another name"):
        f(np.ones(2), None)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
def test_integers_do_not_widen_the_result(dtype):
    assert pa.fuse(lambda xp, a, b: a * b)(np.arange(2), np.ones(2, dtype)).dtype == dtype


def test_the_tape_keeps_the_kernels_dtype():
    f = pa.fuse(lambda xp, x: (x > 0) * 0.5 * x)
    loss, grad = pa.value_and_grad(lambda x: f(x).sum())(np.float32([2, -2]))
    assert (loss.dtype, loss, grad.tolist()) == (np.float32, 1, [0.5, 0])


def test_it_joins_the_kernel_of_its_caller():
    class Doubling(optim.Rule):
        def apply(self, xp, state, x, dx, t):
            return state, doubled(dx) + dx

    x = np.ones(2, np.float32)
    with pa.strict():
        assert pa.fuse(lambda xp, x: doubled(x=x) + x)(x).tolist() == [3, 3]
        assert optim.update(optim.setup(Doubling(), x), x, x)[1].tolist() == [-2, -2]


@pytest.mark.parametrize(
    "f",
    [lambda xp, x: xp.log(x, 2), lambda xp, x: xp.round(x, decimals=2), lambda xp, x: xp.where(x)],
)
def test_a_function_takes_only_the_standards_arguments(f):
    with pytest.raises(pa.ArgumentTypeError, match="takes exactly"):
        pa.fuse(f)(np.ones(2))


@pytest.mark.parametrize("f", [lambda xp, x: ~x, lambda xp, x: (x > 0) & x < 1])
def test_bitwise_operators_refuse_floats_as_arrays_do(f):
    with pytest.raises(TypeError, match="not supported"):
        pa.fuse(f)(np.ones(2))


def test_a_choice_between_booleans_is_boolean():
    f = pa.fuse(lambda xp, x: (xp.where(x > 0, False, True), ~xp.where(x > 0, x > 1, True)))
    assert [repr(y.tolist()) for y in f(np.arange(2.0))] == ["[True, False]", "[False, True]"]

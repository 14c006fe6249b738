"""The tape's own behaviour: its errors, its memory, and operations as nodes."""

import copy
import math
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import array_api_strict as strict
import dask
import dask.array as da
import numpy as np
import pytest

import portarr as pa
from portarr.grad.tape import SMALL
from portarr_conformance import assert_close

W = np.array([1.0, 2.0])


def grad(f, x=W):
    return pa.value_and_grad(f)(x)[1]


def assign(target, value):
    target[0] = value


def add_to(target, value):
    target += value


REFUSED = [
    (lambda x: np.einsum("i,i", x, x), "numpy.einsum has no gradient rule"),
    (lambda x: np.add.reduce(x), "numpy.add.reduce has no gradient rule"),
    (lambda x: np.sum(x, where=W > 1), "sum, with arguments beyond the standard's"),
    (lambda x: np.reshape(x, (2, 1), order="F"), "reshape, with arguments beyond"),
    (lambda x: x.cumsum(), "no attribute 'cumsum'"),
    (lambda x: x * np.ma.array(W, mask=[1, 0]), "masked array|off the tape"),
    (lambda x: x * np.eye(2).view(np.matrix), "np.matrix"),
    (lambda x: assign(x, 0), "in-place"),
    (lambda x: assign(np.zeros(2), x[0]), "in-place"),
    (lambda x: add_to(x, 1), "in-place write.*the caller's array"),
    (lambda x: add_to(np.zeros(2), x), "in-place"),
    (lambda x: np.exp(x, out=np.zeros(2)), "in-place"),
    (np.asarray, r"np.asarray\(x\) would take an array off the tape"),
    (lambda x: np.array([x[0], x[1]]), "off the tape"),
    (lambda x: float(x[0]), r"float\(x\)"),
    (lambda x: math.exp(x[0]), r"float\(x\)"),
    (lambda x: x[0].item(), "item"),
    (lambda x: x.tolist(), "tolist"),
    (pickle.dumps, "pickling"),
]


@pytest.mark.parametrize(("f", "message"), REFUSED)
def test_what_would_lose_a_gradient_raises(f, message):
    with pytest.raises(pa.GradientError, match=message):
        grad(f)
    assert_close(grad(np.sum), [1, 1])


def test_another_librarys_namespace_cannot_read_a_stand_in():
    with pytest.raises(pa.GradientError, match=r"portarr\.namespace"):
        grad(strict.sum, strict.ones(2))


def test_stand_ins_do_not_change_backend():
    with pytest.raises(pa.DeviceError, match="would lose its gradient on dask"):
        grad(lambda x: pa.to_device(x, "dask"))
    with pytest.raises(pa.DeviceError, match="numpy and on dask"):
        grad(lambda x: x * da.ones(2))
    with pytest.raises(pa.DeviceError, match="'a' is on numpy and 'b' is on dask"):
        grad(np.sum, {"a": W, "b": da.ones(2)})


def test_a_move_within_a_backend_is_differentiable():
    x = strict.asarray([1.0, 2.0])
    found = grad(
        lambda x: (pa.to_device(x, "array_api_strict:device1", dtype="float32") ** 2).sum(), x
    )
    assert_close(found, 2 * x, check_dtype=True, check_device=True)


def test_an_escaped_stand_in_raises():
    kept = []
    grad(lambda x: kept.append(x.sum()) or kept[0])
    for use in (lambda: kept[0] * 2, lambda: grad(lambda x: (x * kept[0]).sum())):
        with pytest.raises(pa.GradientError, match="escaped"):
            use()
    with pytest.raises(pa.GradientError, match="escaped"):
        grad(lambda x: kept[0])
    assert pa.stop_gradient(kept[0]) == 3


def test_a_loss_that_ignores_its_argument_warns():
    with pytest.warns(pa.PortarrWarning, match="does not depend"):
        assert_close(grad(lambda x: W.sum()), [0, 0])


def test_python_may_read_compare_copy_and_add_up_scalars():
    def f(x):
        loss = 0.0
        for item in copy.deepcopy(x):
            if item > 1.5:
                loss += item * float(pa.stop_gradient(item))
            loss += np.float64(10) * np.square(item)
        assert f"{loss:.1f}" == "54.0"
        return loss

    assert_close(grad(f), [20, 42])


def test_a_small_constant_may_be_reused():
    def f(x):
        buffer, index, loss = np.zeros(2), [0], 0
        for i in range(2):
            buffer[:], index[0] = i + 1, i
            loss = loss + (x * buffer).sum() + pa.matmul(x, buffer) + 10 * x[index].sum()
        return loss

    assert_close(grad(f), [16, 16])


def test_a_write_to_a_stopped_array_does_not_reach_the_tape():
    def f(x):
        y = np.exp(x)
        pa.stop_gradient(y)[:] = 0
        return y.sum()

    assert_close(grad(f), np.exp(W))


def test_a_large_constant_is_locked_until_f_returns():
    data = np.ones((2, SMALL + 1))

    def f(x):
        y = x[0] * data[0]
        data[:] = 2
        return y.sum()

    with pytest.raises(pa.GradientError, match="after the tape has used it is an in-place"):
        grad(f)
    assert_close(grad(lambda x: (x[:, None] * data).sum()), [SMALL + 1] * 2)
    assert data.flags.writeable


def test_each_gradient_has_writable_memory_of_its_own():
    params = [W.copy() for _ in range(5)]
    grads = grad(lambda p: ((p[0] + p[1]) * W).sum() + p[2].sum() + np.concat(p[3:])[1], params)
    for g in grads:
        g += 1
    assert_close(grads, [[2, 3], [2, 3], [2, 2], [1, 2], [1, 1]])


def test_a_hundred_thousand_nodes():
    def f(x):
        for _ in range(100_000):
            x = x * 1.00001
        return x

    assert_close(grad(f, np.array(1.0)), 1.00001**100_000, rtol=1e-9)


def test_a_long_chain_that_is_dropped_is_freed_without_recursion():
    def f(x):
        y = x
        for _ in range(100_000):
            y = -y
        return x.sum()

    threading.stack_size(1 << 21)  # Python 3.13 goes thousands deep to free even nested lists
    try:
        with ThreadPoolExecutor(1) as pool:
            assert_close(pool.submit(grad, f).result(), [1, 1])
    finally:
        threading.stack_size(0)


def test_values_that_no_rule_needs_are_not_kept():
    def f(x):
        for _ in range(100):
            x = 2 * (x + 1) - x
        return x.sum()

    x = np.ones(100_000)
    grad(f, W)
    tracemalloc.start()
    grad(f, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * x.nbytes


def test_the_backward_pass_frees_values_as_it_goes():
    results, alive = [], []

    @pa.op
    def double(x):
        y = 2 * x
        results.append(weakref.ref(y))
        return y

    @double.gradient
    def _(dy, y, x):
        alive.append(sum(result() is not None for result in results))
        return (2 * dy,)

    assert_close(grad(lambda x: double(double(double(double(x)))).sum()), [16, 16])
    assert alive == [4, 3, 2, 1]


def test_threads_have_tapes_of_their_own():
    barrier = threading.Barrier(2, timeout=30)

    def f(x, scale):
        y = x * scale
        barrier.wait()
        return (y * x).sum()

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda scale: pa.value_and_grad(f)(W, scale)[1], [1, 10]))
    assert_close(found, [2 * W, 20 * W])


def test_an_operation_is_one_node_with_tuned_routes_both_ways():
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    with pa.record() as calls, pa.strict():
        found = grad(lambda x: pa.max_pool(x, 4).sum(), x)
    assert [call.op for call in calls] == ["max_pool", "max_pool_grad"]
    assert_close(found, (x == 15) * 1.0)


def test_a_users_rule_is_used_with_the_users_route():
    @pa.op
    def scaled(x, by=2.0, shift=0.0, *, note=None):
        raise AssertionError("the generic body ran")

    scaled.register("numpy")(lambda x, by=2.0, shift=0.0, note=None: np.asarray(x) * by + shift)
    scaled.gradient(lambda dy, y, x, by=2.0, shift=0.0, note=None: (dy * by, lambda: dy * x))
    found = grad(lambda p: scaled(p[0], by=p[1]).sum(), [W, np.array(5.0)])
    assert_close(found, [[5, 5], 3])
    with pytest.raises(pa.GradientError, match="no gradient for its argument 'shift'"):
        grad(lambda x: scaled(x, shift=x).sum())
    with pytest.raises(pa.GradientError, match="keyword-only argument 'note'"):
        grad(lambda x: scaled(x, note=x).sum())


def test_an_operation_with_lists_and_several_results():
    @pa.op
    def stats(arrays):
        return arrays[0] + arrays[1], arrays[0] * arrays[1], arrays[0] > 0

    stats.gradient(lambda dy, y, xs: ([dy[0] + dy[1] * xs[1], dy[0] + dy[1] * xs[0]],))
    assert_close(grad(lambda x: stats([x, 3 * W])[1].sum()), 3 * W)
    assert_close(grad(lambda x: sum(stats([x, x])[:2]).sum()), 2 + 2 * W)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda dy, y, x: dy, "must return a tuple"),
        (lambda dy, y, x: (None,), "no gradient for its argument 'x'"),
        (lambda dy, y, x: (dy[:1],), r"gave shape \(1,\).*shape \(2,\)"),
        (lambda dy, y, x: (2.0,), "gave a float"),
    ],
)
def test_a_wrong_rule_is_named(rule, message):
    @pa.op
    def twice(x):
        return 2 * x

    twice.gradient(rule)
    with pytest.raises(pa.GradientError, match=f"rule of twice.*{message}"):
        grad(lambda x: twice(x).sum())


def test_an_operation_with_no_rule_is_a_fallback():
    square = pa.op(lambda x: x * x)
    with pytest.raises(pa.FallbackError, match="no gradient rule"), pa.strict():
        grad(lambda x: square(x).sum())


def test_dask_gradients_stay_lazy_and_chunked():
    x = np.arange(24.0).reshape(6, 4) / 24
    data, w = da.from_array(x, chunks=(2, 4)), da.from_array(x.T, chunks=(4, 3))

    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        found = grad(lambda w: ((data @ w)[1:] ** 2).sum(), w)
    assert found.chunks == w.chunks
    assert_close(found, 2 * x[1:].T @ (x @ x.T)[1:])


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_a_mask_on_dask(shape):
    x = np.array([1.0, -2.0, 3.0, -4.0, 0.0, 6.0]).reshape(shape)
    value, found = pa.value_and_grad(lambda x: x[x > 0].sum())(da.from_array(x, chunks=2))
    assert_close((value, found), (10, (x > 0) * 1.0))
    assert pa.device_of(found) == "dask"


def test_an_optimiser_step_inside_f_is_followed():
    def f(x):
        return pa.optim.update(pa.optim.setup(pa.optim.SGD(lr=0.25), x), x, x * x)[1].sum()

    assert_close(grad(f), 1 - W / 2)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: np.sort(x, axis=None) @ np.arange(4.0), [[2, 0], [1, 3]]),
        (lambda x: np.var(x, ddof=1) * 1.5, [[0, -2], [-1, 3]]),
        (lambda x: np.diff(x, 1, 0).sum(), [[-1, -1], [1, 1]]),
        (lambda x: np.linalg.trace(x) * np.shape(x)[0] * np.ndim(x), [[4, 0], [0, 4]]),
        (lambda x: x[range(2), [1, 1]].sum(), [[0, 1], [0, 1]]),
    ],
)
def test_numpys_own_spellings(f, expected):
    assert_close(grad(f, np.array([[3.0, 1.0], [2.0, 6.0]])), np.array(expected, float))

"""One meaning where the standard is silent: kinks, half precision, and what has no answer."""

import numpy as np
import pytest

import portarr as pa
from portarr.grad.tape import TAPED
from portarr.plugin import HALF, astype, constant, dtype_of
from portarr_conformance import assert_close
from portarr_conformance.cases_edges import KINKS, TIES
from portarr_conformance.cases_standard import ids
from portarr_conformance.gradients import as_loss, finite_differences, results
from portarr_conformance.runners import in_one_piece


def floats(device, values, dtype="float32"):
    return pa.to_device(np.array(values, np.float32), device, dtype=dtype)


def slope(f, x):
    return pa.value_and_grad(lambda x: pa.namespace(x).sum(f(pa.namespace(x), x)))(x)[1]


def both_ways(f, x):
    """`f(xp, x)`, of the real array and of a stand-in for it."""
    yield lambda: results(f(pa.namespace(x), x))
    yield lambda: TAPED.vjp(lambda xs: results(f(pa.namespace(*xs), *xs)), [x])[0]


@pytest.mark.parametrize("name", KINKS)
def test_gradients_at_kinks_are_the_tapes(device, name):
    gradient = pa.value_and_grad(as_loss(KINKS[name]))
    found = in_one_piece(gradient, device)([floats(device, TIES)])
    assert_close(found, gradient([np.array(TIES)]), rtol=1e-4, atol=1e-4)


def test_gradients_at_kinks_that_users_meet(device):
    zeros = floats(device, [0, 0])
    assert_close(slope(lambda xp, x: xp.linalg.vector_norm(x) ** 2, zeros), [0, 0])
    logistic = lambda xp, z: xp.maximum(z, 0) - z + xp.log1p(xp.exp(-xp.abs(z)))  # noqa: E731
    assert_close(slope(logistic, zeros), [-0.5, -0.5])
    assert_close(slope(lambda xp, x: xp.clip(x, 0, 6), floats(device, [0, 3, 6, 7])), [1, 1, 1, 0])


def _kept(xp, y, x):
    return xp.astype(y, x.dtype)  # on NumPy 2.1, a Python number makes bfloat16 float32


WIDE = {
    "sum": lambda xp, x: (xp.sum(x), xp.sum(x, axis=0)),
    "prod": lambda xp, x: xp.prod(_kept(xp, 1 + x / 128, x), axis=0),
    "mean": lambda xp, x: (xp.mean(_kept(xp, x * 128, x)), xp.mean(x, axis=0)),
    "var": lambda xp, x: (xp.var(_kept(xp, x * 64, x), axis=0), xp.std(_kept(xp, x * 1024, x))),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=0),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(_kept(xp, 1 + x / 128, x), axis=0),
    "matmul": lambda xp, x: xp.matmul(xp.matrix_transpose(x), x),
    "vecdot": lambda xp, x: (xp.vecdot(x, x, axis=-2), xp.linalg.vecdot(x, x, axis=-2)),
    "tensordot": lambda xp, x: xp.tensordot(x, x),
    "linalg.trace": lambda xp, x: xp.linalg.trace(xp.broadcast_to(x[:, :1], (1024, 1024))),
    "linalg.vector_norm": lambda xp, x: xp.linalg.vector_norm(_kept(xp, x * 512, x), axis=0),
    "linalg.matrix_norm": lambda xp, x: xp.linalg.matrix_norm(_kept(xp, x * 512, x)),
}


@pytest.mark.parametrize("name", WIDE)
def test_half_precision_accumulates_in_float32(device, name):
    host = np.stack([np.ones(1024), np.arange(1024) % 2], axis=1)
    expected = results(WIDE[name](np, host))
    for dtype in sorted(device.dtypes & HALF):
        for call in both_ways(WIDE[name], floats(device, host, dtype)):
            found = call()
            assert {*map(dtype_of, found)} == {dtype}
            assert_close(found, expected, rtol=2**-7, note=dtype)


def _selections(xp, x):
    places = xp.argmax(x, axis=0), xp.argmin(x, axis=0), xp.argsort(x)
    picked = xp.where(x > 1, x, -x), xp.max(x, axis=1), xp.min(x), xp.sort(x), xp.tril(x)
    rounded = xp.round(x), xp.floor_divide(x, x[:, :1]), xp.remainder(x, x[:, :1])
    return *picked, *rounded, *(xp.astype(y, x.dtype) for y in places)


def test_selections_keep_half_precision(device):
    host = np.array([[1.5, -2.25, 0.75], [-0.5, 4.0, 2.5]])
    for dtype in sorted(device.dtypes & HALF):
        for call in both_ways(_selections, floats(device, host, dtype)):
            found = call()
            assert [*map(dtype_of, found)] == [dtype] * len(found)
            assert_close(found, [*_selections(np, host)], rtol=0, atol=0, note=dtype)


def test_nan_sorts_last_whatever_its_sign(device):
    x = floats(device, [1, -np.nan, -np.inf, np.inf])
    for call in both_ways(lambda xp, x: (xp.sort(x), xp.astype(xp.argsort(x), x.dtype)), x):
        assert_close(call(), [[-np.inf, 1, np.inf, np.nan], [2, 0, 3, 1]])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_questions_about_half_precision(device, name):
    x = floats(device, [1], name if name in device.dtypes else "float32")
    xp = pa.namespace(x)
    assert xp.isdtype(x.dtype, "real floating")
    assert not xp.isdtype(x.dtype, ("integral", "bool"))
    assert xp.finfo(x.dtype).eps == {"float16": 2**-10, "bfloat16": 2**-7}.get(dtype_of(x), 2**-23)
    assert xp.result_type(x, 1.0) == xp.result_type(2, x.dtype) == x.dtype


def test_floor_divide_goes_with_remainder(device):
    # Each quotient is just short of a whole number, and rounds to it.
    # The last, times its divisor, would overflow.
    a, b = np.float32([[1, -1, 2, 0.5, 6, -3e38], [0.1, -0.1, 0.2, 0.1, -1.5, 1e38]])
    for call in both_ways(lambda xp, x: xp.floor_divide(x[0, :], x[1, :]), floats(device, [a, b])):
        assert_close(call(), [[9, 9, 9, 4, -4, -4]], rtol=0, atol=0)
    for call in both_ways(lambda xp, x: xp.remainder(x[0, :], x[1, :]), floats(device, [a, b])):
        assert_close(call(), [a % b])


def _matrix(x, values):
    return constant(values, x, "float32") + 0 * x[0, 0]


UNANSWERABLE = {
    "take": lambda xp, x: xp.take(x, ids(x, [4]), axis=0),
    "take from the end": lambda xp, x: xp.take(x, ids(x, [-4]), axis=1),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, ids(x, [[3]] * 4), axis=1),
    "cholesky": lambda xp, x: xp.linalg.cholesky(_matrix(x, [[1, 2], [2, 1]]))[1, :],
    "inv": lambda xp, x: xp.linalg.inv(_matrix(x, [[1, 2], [2, 4]])),
    "solve": lambda xp, x: xp.linalg.solve(_matrix(x, [[1, 2], [2, 4]]), x[:2, :]),
}


@pytest.mark.parametrize("name", UNANSWERABLE)
def test_what_has_no_answer_raises_or_is_nan(device, name):
    for call in both_ways(UNANSWERABLE[name], floats(device, TIES)):
        try:
            (found,) = pa.to_device(call(), "numpy")
        except (IndexError, ValueError, RuntimeError):
            continue
        assert np.isnan(found).all()


def test_creation_functions_take_portarrs_devices(device):
    x = floats(device, [1, 2])
    xp, options = pa.namespace(x), {"dtype": x.dtype, "device": pa.device_of(x)}
    made = xp.zeros(2, **options), xp.asarray([1, 2], **options), xp.ones_like(x, **options)
    assert_close(made, ([0, 0], [1, 2], [1, 1]))
    assert pa.device_of(made) == device


@pa.op
def straight_through(x, step=1.0):
    return pa.namespace(x).round(x / step) * step


straight_through.gradient(lambda dy, y, x, step=1.0: (dy,))


@pa.op
def clipped_and_counted(x, weights):
    return x * weights[0] * weights[1], astype(x > 1, "int32")


@clipped_and_counted.gradient
def _(dy, y, x, weights):
    return pa.namespace(x).clip(dy[0], max=2.0), [lambda: x, y[0]]


def test_an_operations_rule_holds(device):
    x = floats(device, [0.2, 1.7])
    assert_close(slope(lambda xp, x: 3 * straight_through(x), x), [3, 3])
    assert_close(slope(lambda xp, x: straight_through(x, step=0.5) ** 2, x), [0, 3])
    assert_close(slope(lambda xp, x: slope(_cubed, x), x), [0, 12])

    def loss(xs):
        y = clipped_and_counted(xs[0], xs[1:])[0]
        return pa.namespace(y).sum(y * floats(device, [1, 5]))

    grads = pa.value_and_grad(loss)([x, x + 1, floats(device, [2, 0])])[1]
    assert_close(grads, [[1, 2], [0.2, 1.7], [0.48, 0]])


def _cubed(xp, x):
    return straight_through(x) ** 3


def _written(xp, x):
    y = xp.zeros((3, 3), dtype=x.dtype, device=pa.device_of(x))
    y[0, :], y[1:, ::2] = x[0, :], x[1:3, :2] ** 2
    y[ids(x, [2, 0, 2]), ids(x, [1, 1, 1])] = 3 * x[2, :]
    y[y > 2.5] = x[0, 0]
    y *= x[:3, :]
    y[2, ...] += x[3, :]
    return y


def test_the_tape_takes_writes(device):
    host = np.arange(1.0, 13.0).reshape(4, 3) / 10
    loss = as_loss(_written)
    found = TAPED.value_and_grad(lambda xs: (loss(xs), []), [floats(device, host)])
    assert_close(
        [found[0], *found[2]], [loss([host]), *finite_differences(loss, [host])], atol=1e-5
    )

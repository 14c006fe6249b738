"""Quantiles, interpolation, running extremes and dynamic slices: ties, NaN and bad indices."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.runners import in_one_piece

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def value_and_gradient(device, f, *arrays):
    """`f(*arrays)`, and the gradient of the sum of its finite elements for each of the arrays."""

    def loss(arrays):
        xp, y = pa.namespace(*arrays), f(*arrays)
        return xp.sum(xp.where(xp.isfinite(y), y, xp.zeros_like(y))), y

    both = in_one_piece(pa.value_and_grad(loss, has_aux=True), device)
    (_, y), gradients = both(pa.to_device([np.float32(x) for x in arrays], device))
    return y, *gradients


def test_quantiles_of_ties_infinities_and_nan(device):
    x = [[2, 1, 2, 2], [INF, 3, -INF, 5], [1, -NAN, 2, 3]]
    y, dx, dq = value_and_gradient(device, lambda x, q: pa.quantile(x, q, 1), x, [0, 0.5, 1])
    assert_close(y, [[1, -INF, NAN], [2, 4, NAN], [2, INF, NAN]])
    assert_close(dx, [[0.5, 1, 0.5, 1], [0, 0.5, 0, 0.5], [0, 0, 0, 0]])
    assert_close(dq, [3, 6, 0])


def test_interp_at_repeated_knots_and_beyond_the_ends(device):
    x, xs, ys = [-INF, 0, 0.5, 1, 3, INF, NAN], [0, 1, 1, 3, 3], [1, 3, 5, 4, 7]
    y, dx, dxs, dys = value_and_gradient(device, pa.interp, x, xs, ys)
    assert_close(y, [1, 1, 2, 5, 7, 7, NAN])
    assert_close(dx, [0, 2, 2, -0.5, 0, 0, 0])
    assert_close([dxs, dys], [[-3, -1, 0.5, 0, 0], [2.5, 0.5, 1, 0, 2]])


def test_running_extremes_of_ties_infinities_and_nan(device):
    def running(a, b):
        ys = [pa.cumulative_max(a, axis=0), pa.cumulative_logsumexp(b, axis=0)]
        return pa.namespace(a).stack(ys)

    y, da, db = value_and_gradient(device, running, [2, 1, 2, NAN, 3], [-INF, -INF, 0, 0, INF])
    assert_close(y, [[2, 2, 2, NAN, NAN], [-INF, -INF, 0, np.log(2), INF]])
    assert_close([da, db], [[2, 0, 1, 0, 0], [0, 0, 1.5, 0.5, 0]])


def test_grid_sample_far_outside(device):
    grid = np.reshape([-INF, -1e30, 0.25, 1, NAN], (1, 5, 1))
    y, dx, dgrid = value_and_gradient(device, pa.grid_sample, [[[2, 6]]], grid)
    assert_close([y, dx], [[[[0, 0, 5, 3, NAN]]], [[[0.25, 1.25]]]])
    assert_close(dgrid[0, :, 0], [0, 0, 4, -6, 0])


MISUSES = {
    "slice": lambda x, i: pa.dynamic_slice(x, i[0], 2),
    "slice from the end": lambda x, i: pa.dynamic_slice(x, i[0] - 3, 2),
    "update": lambda x, i: pa.dynamic_update_slice(x, x[:2], i[0]),
    "weights": lambda x, i: pa.bincount(i, x, length=2),
    "quantile": lambda x, i: pa.quantile(x, x[0]),
    "knots": lambda x, i: pa.interp(x, x, x),
}


@pytest.mark.parametrize("name", MISUSES)
def test_what_is_out_of_range_raises_or_gives_nan(device, name):
    arrays = pa.to_device((np.float32([3, 1, 2]), np.int32([2, 0, 2])), device)
    for f in MISUSES[name], pa.compile(MISUSES[name]):
        try:
            y = pa.to_device(f(*arrays), "numpy")
        except (pa.ArgumentError, IndexError):
            continue
        assert np.isnan(y).any()


def test_a_cast_to_integers_has_no_gradient(device):
    def fraction(x):
        xp = pa.namespace(x)
        return 3 * (x - xp.astype(xp.astype(x, xp.int32), xp.float32))

    assert_close(value_and_gradient(device, fraction, [1.5]), ([1.5], [3]))

"""The functions of the standard that MLX lacks, and that the conformance kit does not ask for."""

import mlx.core as mx
import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

X = np.float32([[2, -0.0, 2, -1], [0, 3, -1, 0.5]])

CALLS = {
    "argsort": lambda xp, x: xp.argsort(x, stable=True),
    "searchsorted": lambda xp, x: xp.searchsorted(xp.sort(x[0]), x[1], side="right"),
    "isin": lambda xp, x: xp.isin(x, x[0], invert=True),
    "nonzero": lambda xp, x: xp.nonzero(x),
    "unique_all": lambda xp, x: tuple(xp.unique_all(x + 0)),
    "unique_counts": lambda xp, x: tuple(xp.unique_counts(x)),
    "unique_inverse": lambda xp, x: tuple(xp.unique_inverse(x)),
    "unique_values": lambda xp, x: xp.sort(xp.unique_values(x)),
    "nextafter": lambda xp, x: xp.nextafter(x, xp.flip(x, axis=0)),
    "signbit": lambda xp, x: xp.signbit(x),
    "svdvals": lambda xp, x: xp.round(100 * xp.linalg.svdvals(x)),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_agrees_with_numpy(name):
    x = pa.to_device(X, "mlx")
    assert_close(CALLS[name](pa.namespace(x), x), CALLS[name](np, X), rtol=0, atol=0)


def test_a_descending_argsort_is_stable():
    x = pa.to_device(X, "mlx")
    assert_close(pa.namespace(x).argsort(x, descending=True), np.argsort(-X, stable=True))


@pytest.mark.parametrize("name", ["fft", "rfft", "rfftn", "ihfft"])
def test_a_transform_of_float64_warns_that_it_narrows(name):
    host = X.astype(np.float64)
    x = pa.to_device(host, "mlx", dtype="float64")
    with pytest.warns(pa.PrecisionWarning, match="complex64"):
        found = getattr(pa.namespace(x).fft, name)(x)
    assert_close(found, getattr(np.fft, name)(host))


@pytest.mark.parametrize("name", ["and", "or", "xor", "left_shift", "right_shift"])
def test_integer_bitwise_functions_under_vmap_of_one_operand(name):
    rows = np.arange(12, dtype=np.int32).reshape(4, 3)
    ours, numpys = (
        getattr(pa.namespace(x), f"bitwise_{name}") for x in (mx.array(rows), np.zeros(1))
    )
    for other in (np.int32([1, 2, 3]), 2):
        given = other if type(other) is int else mx.array(other)
        first = mx.vmap(lambda x, y=given: ours(x, y))(mx.array(rows))
        second = mx.vmap(lambda x, y=given: ours(y, x))(mx.array(rows))
        assert first.tolist() == numpys(rows, other).tolist()
        assert second.tolist() == numpys(other, rows).tolist()

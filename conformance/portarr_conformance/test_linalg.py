"""`portarr.linalg` against NumPy in float64, and what it does where there is no answer."""

import numpy as np
import pytest

import portarr as pa
from portarr import linalg
from portarr.plugin import backend_of
from portarr_conformance import assert_close
from portarr_conformance.gradients import as_loss, finite_differences, inputs, magnitude
from portarr_conformance.runners import in_one_piece

A, B = inputs([(2, 3, 3), (3, 2)])
A = A + np.float64([[0, 2, 0], [0, 0, 2], [2, 0, 0]])  # so that rows are exchanged
GRAM = A @ A.mT


def _through_eig(a):
    values, vectors = np.linalg.eig(a)
    return (vectors * np.exp(values)[..., None, :] @ np.linalg.inv(vectors)).real


def _lu(xp, a, b):
    p, lower, upper = linalg.lu(a)
    return xp.matmul(p, xp.matmul(xp.tril(lower), xp.triu(upper))), p


CASES = {
    "solve_triangular": (
        lambda xp, a, b: linalg.solve_triangular(a, b, transpose=True),
        np.linalg.solve(np.triu(A).mT, B),
    ),
    "cho_solve": (
        lambda xp, a, b: linalg.cho_solve(linalg.cholesky(xp.matmul(a, xp.matrix_transpose(a))), b),
        np.linalg.solve(GRAM, B),
    ),
    "lu": (_lu, (A, np.round(A / 2.4))),
    "lstsq": (lambda xp, a, b: linalg.lstsq(b, a), np.linalg.pinv(B) @ A),
    "expm": (lambda xp, a, b: linalg.expm(2 * a), _through_eig(2 * A)),
    "eigh_apply": (lambda xp, a, b: linalg.eigh_apply(xp.exp, a), _through_eig((A + A.mT) / 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(device, name):
    f, expected = CASES[name]

    def both(arrays):
        return f(pa.namespace(*arrays), *arrays), pa.value_and_grad(as_loss(f))(arrays)[1]

    found, grads = in_one_piece(both, device)(pa.to_device([A, B], device, dtype="float32"))
    assert pa.device_of(found) == device
    assert_close(found, expected, rtol=1e-4, atol=1e-4)
    slopes = finite_differences(as_loss(f), [A.copy(), B.copy()])
    assert_close(grads, slopes, rtol=2e-4, atol=1e-4 * magnitude(slopes))


def test_only_the_matrix_that_fails_is_nan(device):
    mixed = GRAM - np.float64([[0, 0, 0], [0, 0, 0], [0, 0, 99]]) * [[[1]], [[0]]]
    expected = np.stack([np.full((3, 3), np.nan), np.linalg.cholesky(GRAM[1])])
    a = pa.to_device(mixed, device, dtype="float32")
    assert_close(linalg.cholesky(a, check=False), expected)
    if backend_of(a).concrete(a):
        with pytest.raises(linalg.LinAlgError, match="check=False"):
            linalg.cholesky(a)
    else:
        assert_close(linalg.cholesky(a), expected)

"""The namespace takes NumPy's scalars where the standard has Python's numbers."""

import numpy as np
import pytest

import portarr as pa

HOST = np.float32([[0.125, 0.75, 0.5], [1.5, 0.25, 2.0]])
ZERO, ONE, TWO, THREE = np.arange(4)
HALF = np.float32(0.5)
REDUCTIONS = "all", "any", "max", "mean", "min", "prod", "std", "sum", "var"
BINARY = "atan2", "copysign", "hypot", "logaddexp", "maximum", "minimum", "nextafter"


def results(xp, x):
    return {
        "arange": xp.arange(ONE, stop=THREE),
        "arange of floats": xp.arange(HALF, THREE, HALF),
        "asarray": xp.asarray([[HALF], [HALF]]),
        "eye": xp.eye(TWO, THREE, k=ONE),
        "full": xp.full(TWO, HALF),
        "ones": xp.ones(TWO),
        "zeros": xp.zeros(THREE),
        "expand_dims": xp.expand_dims(x, axis=ONE),
        "squeeze": xp.squeeze(x[:1], axis=ZERO),
        "tensordot": xp.tensordot(x, x, axes=TWO),
        "linalg.tensordot": xp.linalg.tensordot(x, x, axes=TWO),
        "linalg.vector_norm": xp.linalg.vector_norm(x, axis=ONE),
        **{name: getattr(xp, name)(x, axis=ONE) for name in REDUCTIONS},
        **{name: getattr(xp, name)(x, HALF) for name in BINARY},
    }


@pytest.mark.parametrize("device", ["torch", "jax", "mlx"])
def test_sizes_axes_and_operands_may_be_numpy_scalars(device):
    x = pa.to_device(HOST, device)
    expected = results(np, HOST)
    for name, y in results(pa.namespace(x), x).items():
        assert pa.device_of(y) == pa.device_of(x), name
        assert tuple(y.shape) == expected[name].shape, name
        np.testing.assert_allclose(pa.to_device(y, "numpy"), expected[name], 1e-6, err_msg=name)


def test_a_wrong_numpy_scalar_is_refused_as_a_python_number_is():
    x = pa.to_device(HOST, "torch")
    for axis in (3, THREE):
        with pytest.raises(IndexError, match="out of range"):
            pa.namespace(x).sum(x, axis=axis)

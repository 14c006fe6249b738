"""The elementwise functions that CUDA's own library lacks, and reductions over all pairs."""

import numpy as np
import pytest

import portarr as pa
from tests.cuda.conftest import GPUS
from tests.host import test_outer
from tests.host.test_functions import assert_same, edges

pytestmark = pytest.mark.parametrize("target", ["numpy", *GPUS], indirect=True)


def quotients(a, b):
    return a // b, a % b


def whole(a, b):
    return *quotients(a, b), a ** (b & 63)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint32", "int64"])
def test_quotients_and_powers_are_in_the_kernel(target, dtype):
    if dtype == "float32":
        f, values = quotients, np.append(edges(dtype), np.float32([0.1, -3e38, 1e38]))
    else:
        f, values = whole, np.array([*range(-7, 8), np.iinfo(dtype).min]).astype(dtype)
    args = values[:, None], values
    f, given = pa.compile(f), pa.to_device(args, target)
    assert [node.primitive.name for node in f.program(*given).nodes] == ["CUDA_kernels"]
    with np.errstate(all="ignore"):
        results = pa.to_device(f(*given), "numpy")
        for found, expected in zip(results, f.__wrapped__(*args), strict=True):
            (assert_same if dtype == "float32" else np.testing.assert_array_equal)(found, expected)


def test_a_pairwise_energy_and_its_gradient(target):
    loss = test_outer.loss_of(test_outer.forces)
    found = pa.compile(pa.value_and_grad(loss))(pa.to_device([test_outer.X, test_outer.Y], target))
    test_outer.assert_as_torch(loss, *pa.to_device(found, "numpy"))

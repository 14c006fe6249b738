"""`portarr.special`, against torch's functions in float64."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

torch = pytest.importorskip("torch", reason="the reference is torch, in float64")

X = np.array([0.1, 0.5, 1.0, 2.0, 9.0], np.float32)
SOME = {
    "gammaln": lambda special, x: special.gammaln(x),
    "log_ndtr": lambda special, x: special.log_ndtr(-4 * x),
    "ndtri": lambda special, x: special.ndtri(x / 10),
    "i1e": lambda special, x: special.i1e(x),
    "xlogy": lambda special, x: special.xlogy(3, x),
}


@pytest.mark.parametrize("name", SOME)
def test_values(name, device):
    x = pa.to_device(X, device)
    found = SOME[name](pa.namespace(x).special, x)
    assert pa.device_of(found) == device
    assert_close(found, SOME[name](torch.special, torch.tensor(X).double()), rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
def test_a_batch_of_second_derivatives(run, device):
    def slope(f):
        return lambda x: pa.value_and_grad(lambda x: pa.namespace(x).sum(f(x)))(x)[1]

    found = slope(slope(run(pa.vmap(pa.special.gammaln))))(pa.to_device(X, device))
    assert_close(found, torch.polygamma(1, torch.tensor(X).double()), rtol=2e-6, atol=0)

"""The incomplete gamma and beta functions, against torch in float64 and a closed form."""

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

torch = pytest.importorskip("torch", reason="the reference is torch, in float64")

A = np.array([1e-3, 0.5, 3.0, 3.0, 12.0, 12.0], np.float32)
X = np.array([0.5, 60.0, 1.0, 4.0, 12.0, 30.0], np.float32)


def test_a_tail_and_its_gradients(device):
    def total(args):
        y = pa.special.gammaincc(*args)
        return pa.namespace(y).sum(y), y

    (_, y), grads = pa.value_and_grad(total, has_aux=True)(pa.to_device([A, X], device))
    a, x, exact = torch.tensor(A).double(), torch.tensor(X).double(), torch.special.gammaincc
    in_a = (exact(a * (1 + 1e-5), x) - exact(a * (1 - 1e-5), x)) / (2e-5 * a)
    in_x = -torch.distributions.Gamma(a, 1.0).log_prob(x).exp()
    for found, expected in zip([y, *grads], [exact(a, x), in_a, in_x], strict=True):
        assert_close(found, expected, rtol=2e-5, atol=0)


def test_a_compiled_batch_of_p_values(device):
    p_value = pa.compile(pa.vmap(lambda t: 2 * pa.namespace(t).special.stdtr(1, -t)))
    expected = 2 * torch.atan(1 / torch.tensor(X).double()) / torch.pi
    assert_close(p_value(pa.to_device(X, device)), expected, rtol=1e-5, atol=0)

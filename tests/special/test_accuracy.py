"""The gamma family against SciPy."""

import numpy as np
import pytest
import scipy.special

import portarr as pa

X = np.array([0.3, 2.0, 9.0, -1.4, -30.2, 100.0, 0.0, -2.0, np.inf, np.nan])


@pytest.mark.parametrize("name", ["gammaln", "gamma", "digamma"])
def test_values(name):
    expected = getattr(scipy.special, name)(X)
    np.testing.assert_allclose(getattr(pa.namespace(X).special, name)(X), expected, rtol=1e-13)

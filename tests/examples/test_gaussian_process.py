"""One source finds scikit-learn's optimum on every backend."""

import functools

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel

from examples import gaussian_process


@functools.cache
def reference():
    kernel = ConstantKernel() * RBF([1.0, 1.0]) + WhiteKernel()
    return GaussianProcessRegressor(kernel, alpha=0).fit(*gaussian_process.observations())


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
def test_it_matches_scikit_learn(device):
    params, value = gaussian_process.fit(device, steps=60)
    theta = np.log([params["signal"], *params["length"], params["noise"]], dtype=np.float64)
    assert value == pytest.approx(reference().log_marginal_likelihood(theta), abs=2e-3)
    assert value == pytest.approx(reference().log_marginal_likelihood_value_, abs=1e-2)


def test_the_command(capsys):
    gaussian_process.main(["--steps", "2"])
    assert "log marginal likelihood on numpy: -" in capsys.readouterr().out


def test_a_wrong_device_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="1"):
        gaussian_process.main(["--device", "nowhere"])
    assert "nowhere" in capsys.readouterr().err

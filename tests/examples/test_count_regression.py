"""One source samples one posterior on every backend, and it is the one that statsmodels implies."""

import functools

import numpy as np
import pytest
from scipy import stats
from statsmodels.discrete.discrete_model import NegativeBinomial

from examples import count_regression

FEW_ROWS, FEW_DRAWS = slice(None, None, 10), 100


def reference(x, y):
    """The estimates of the coefficients and of alpha, and their standard errors."""
    fit = NegativeBinomial(y, x).fit(method="newton", disp=False)
    assert fit.mle_retvals["converged"]
    return fit.params, fit.bse


def assert_agrees(means, deviations, draws, x, y):
    """Allow four Monte Carlo errors, and for the distance from a posterior's mode to its mean."""
    estimates, errors = reference(x, y)
    # In deviations. Repeated runs scatter up to 1.3 times as much as independent draws would.
    allowed = 4 * 1.3 / np.sqrt(count_regression.CHAINS * draws)
    # By importance sampling, alpha's mean is the furthest: 0.2 deviations for 2,019 rows.
    skew = 9 / np.sqrt(len(y))
    np.testing.assert_allclose((means - estimates) / errors, 0, atol=allowed + skew)
    np.testing.assert_allclose(deviations / errors, 1, atol=allowed / np.sqrt(2))
    # Pooled, they are sharp enough to notice a sampler that accepts every proposal.
    assert np.mean(deviations / errors) == pytest.approx(1, abs=allowed / np.sqrt(2 * len(errors)))


@functools.cache
def few_rows():
    _, x, y = count_regression.dataset()
    return x[FEW_ROWS], y[FEW_ROWS]


@functools.cache
def posterior(device):
    """The means and standard deviations of the coefficients and of alpha."""
    thetas, _ = count_regression.sample(device, *few_rows(), FEW_DRAWS)
    assert count_regression.r_hat(thetas).max() < 1.05
    assert len(np.unique(thetas[:, -1, 0])) == count_regression.CHAINS
    thetas = thetas.astype(np.float64)
    thetas[..., -1] = np.exp(thetas[..., -1])
    return thetas.mean(axis=(0, 1)), thetas.std(axis=(0, 1))


def test_the_command_agrees_with_statsmodels(capsys):
    count_regression.main(["--draws", "1000"])
    _, *rows, last = capsys.readouterr().out.splitlines()
    names, x, y = count_regression.dataset()
    assert [row.split()[0] for row in rows] == [*names, "alpha"]
    means, deviations, r_hats = np.array([row.split()[1:] for row in rows], np.float64).T
    assert_agrees(means, deviations, 1000, x, y)
    assert r_hats.max() < 1.01
    assert 80 < int(last.partition("%")[0]) < 100


@pytest.mark.parametrize("device", ["torch:cpu", "mlx", "jax:cpu:0"])
def test_each_backend_agrees_with_statsmodels_and_with_numpy(device):
    means, deviations = posterior(device)
    assert_agrees(means, deviations, FEW_DRAWS, *few_rows())
    # The keys are the same, so only rounding differs. It may turn a few near ties in acceptance,
    # and each moves a mean by about one deviation over the number of draws.
    numpy_means, numpy_deviations = posterior("numpy")
    np.testing.assert_allclose((means - numpy_means) / numpy_deviations, 0, atol=0.02)
    np.testing.assert_allclose(deviations, numpy_deviations, rtol=0.02)


def test_the_energy_is_scipys_negative_binomial_with_a_normal_prior():
    x, y = few_rows()
    theta = np.random.default_rng(0).normal(0, 0.1, x.shape[1] + 1)
    mean, alpha = np.exp(x @ theta[:-1]), np.exp(theta[-1])
    likelihood = stats.nbinom.logpmf(y, 1 / alpha, 1 / (1 + alpha * mean)).sum()
    prior = stats.norm(scale=count_regression.PRIOR_DEVIATION)
    expected = -likelihood - np.sum(prior.logpdf(theta) - prior.logpdf(0))
    assert count_regression.energy(theta, x, y) == pytest.approx(expected, rel=1e-11)


def test_r_hat_notices_a_chain_apart_and_a_drift():
    thetas = np.random.default_rng(0).normal(size=(4, 500, 3))
    thetas[0, :, 1] += 2
    thetas[:, :, 2] += np.linspace(0, 4, 500)
    mixed, apart, drifting = count_regression.r_hat(thetas)
    assert mixed < 1.01
    assert min(apart, drifting) > 1.2


@pytest.mark.parametrize("option, value", [("--device", "nowhere"), ("--draws", "-3")])
def test_a_wrong_option_gets_one_line(option, value, capsys):
    with pytest.raises(SystemExit, match="1"):
        count_regression.main([option, value])
    (line,) = capsys.readouterr().err.splitlines()
    assert value in line

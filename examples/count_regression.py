"""Sample a negative-binomial regression's posterior by Hamiltonian Monte Carlo, on any backend.

python examples/count_regression.py --device jax

The counts are visits to a doctor in the RAND Corporation's Health Insurance Experiment. The data
are in the public domain. statsmodels ships them, from Cameron and Trivedi's Microeconometrics
(2005). Like statsmodels' fit, the model treats the rows as independent.
"""

import argparse
from typing import Any

import numpy as np
from statsmodels.datasets import randhie

import portarr as pa
from portarr import random

CHAINS, WARMUP, NEWTON_STEPS, PRIOR_DEVIATION = 4, 20, 10, 10
# A path of length π/2 carries a standard normal to an independent point.
LEAPS, STEP = 3, 0.5


def energy(theta: Any, x: Any, y: Any) -> Any:
    """Minus the log posterior, up to a constant, of the coefficients followed by log(alpha).

    A count has the mean m = exp(x @ coefficients), and the variance m + alpha m².
    """
    xp = pa.namespace(theta, x)
    size, logits = xp.exp(-theta[-1]), x @ theta[:-1] + theta[-1]
    ways = pa.special.gammaln(y + size) - pa.special.gammaln(size) - pa.special.gammaln(y + 1)
    log_mass = ways + y * logits + (y + size) * pa.special.log_expit(-logits)
    return xp.sum((theta / PRIOR_DEVIATION) ** 2) / 2 - xp.sum(log_mass)


@pa.compile
def newton(theta: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """A step towards the mode, and the Cholesky factor of the energy's Hessian."""
    gradient = pa.jacobian(energy)
    factor = pa.linalg.cholesky(pa.jacobian(gradient)(theta, x, y))
    return theta - pa.linalg.cho_solve(factor, gradient(theta, x, y)), factor


def chain(key: Any, mode: Any, factor: Any, x: Any, y: Any, draws: int) -> tuple[Any, Any]:
    """One chain's draws, and whether each was a proposal that it accepted.

    It moves in coordinates z, where the Laplace approximation is a standard normal.
    """
    xp = pa.namespace(key, mode)
    identity = xp.eye(mode.shape[0], dtype=mode.dtype, device=pa.device_of(mode))
    scale = pa.linalg.solve_triangular(factor, identity, lower=True)
    potential = pa.value_and_grad(lambda z: energy(mode + z @ scale, x, y))

    def transition(current: Any, key: Any) -> tuple[Any, Any]:
        for_momentum, for_choice = random.split(key)
        z, before, slope = current
        momentum = random.normal(for_momentum, z.shape)
        total = before + xp.vecdot(momentum, momentum) / 2
        for _ in range(LEAPS):
            momentum = momentum - STEP / 2 * slope
            z = z + STEP * momentum
            after, slope = potential(z)
            momentum = momentum - STEP / 2 * slope
        error = after + xp.vecdot(momentum, momentum) / 2 - total
        accept = error < random.exponential(for_choice, ())
        current = pa.fmap(lambda new, old: xp.where(accept, new, old), (z, after, slope), current)
        return current, (mode + current[0] @ scale, accept)

    for_start, for_steps = random.split(key)
    z = 2 * random.normal(for_start, mode.shape)  # R-hat needs starts that are too far apart
    keys = random.fold_in(for_steps, xp.arange(WARMUP + draws, device=pa.device_of(key)))
    _, (thetas, accepted) = pa.scan(transition, (z, *potential(z)), keys)
    return thetas[WARMUP:], accepted[WARMUP:]


chains = pa.compile(pa.vmap(chain, in_axes=(0, None, None, None, None, None)))


def sample(device: str, x: Any, y: Any, draws: int) -> tuple[Any, Any]:
    """Draws of shape (chain, draw, parameter), and which were accepted, as NumPy arrays."""
    mode = np.zeros(x.shape[1] + 1)
    mode[0] = np.log(y.mean())
    mode, x, y = pa.to_device((mode, x, y), device, dtype="float32")
    for _ in range(NEWTON_STEPS):
        mode, factor = newton(mode, x, y)
    keys = pa.to_device(random.fold_in(random.key(0), np.arange(CHAINS)), device)
    return pa.to_device(chains(keys, mode, factor, x, y, draws), "numpy")


def r_hat(thetas: Any) -> Any:
    """Split R-hat: near 1 if each half of each chain has the spread of all of them together."""
    n = thetas.shape[1] // 2
    halves = np.concatenate([thetas[:, :n], thetas[:, -n:]], dtype=np.float64)
    within = halves.var(axis=1, ddof=1).mean(axis=0)
    between = halves.mean(axis=1).var(axis=0, ddof=1)
    return np.sqrt((n - 1) / n + between / within)


def dataset() -> tuple[list[str], Any, Any]:
    """The predictors' names, their values, and the counts. The first predictor is constant."""
    data = randhie.load()
    x = np.column_stack([np.ones(len(data.exog)), data.exog])
    return ["constant", *data.exog_name], x, data.endog.to_numpy(np.float64)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("--draws", type=int, default=500, help=f"in each of {CHAINS} chains")
    args = parser.parse_args(argv)
    if args.draws < 4:
        parser.exit(1, f"{parser.prog}: --draws is {args.draws}, but R-hat needs at least 4\n")
    names, x, y = dataset()
    try:
        thetas, accepted = sample(args.device, x, y, args.draws)
    except pa.PortarrError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    thetas = np.concatenate([thetas[..., :-1], np.exp(thetas[..., -1:])], axis=-1, dtype=np.float64)
    columns = thetas.mean(axis=(0, 1)), thetas.std(axis=(0, 1)), r_hat(thetas)
    print(f"{'':8} {'mean':>9} {'sd':>9} {'R-hat':>6}")
    for name, mean, deviation, ratio in zip([*names, "alpha"], *columns, strict=True):
        print(f"{name:8} {mean:9.5f} {deviation:9.5f} {ratio:6.3f}")
    print(f"{accepted.mean():.0%} of proposals accepted on {args.device}")


if __name__ == "__main__":
    main()

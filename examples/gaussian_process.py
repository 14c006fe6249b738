"""Fit a Gaussian process's kernel by the gradient of its marginal likelihood, on any backend.

python examples/gaussian_process.py --device mlx
"""

import argparse
import math
from typing import Any

import numpy as np

import portarr as pa
from portarr import optim


def covariance(params: Any, x: Any) -> Any:
    """A squared-exponential kernel at the points `x`, plus noise. `params` are logarithms."""
    xp = pa.namespace(params["length"], x)
    scaled = x / xp.exp(params["length"])
    distances = xp.sum((scaled[:, None, :] - scaled[None, :, :]) ** 2, axis=-1)
    identity = xp.eye(x.shape[0], dtype=x.dtype, device=pa.device_of(x))
    return xp.exp(params["signal"] - distances / 2) + xp.exp(params["noise"]) * identity


def log_likelihood(params: Any, x: Any, y: Any) -> Any:
    """Equation 2.30 of Rasmussen and Williams (2006)."""
    k = covariance(params, x)
    xp = pa.namespace(k)
    factor = xp.linalg.cholesky(k)
    white = pa.linalg.solve_triangular(factor, y, lower=True)
    volume = xp.sum(xp.log(xp.linalg.diagonal(factor)))
    return -xp.vecdot(white, white) / 2 - volume - y.shape[0] * math.log(2 * math.pi) / 2


def observations(count: int = 60) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (count, 2))
    return x, np.sin(2 * x[:, 0]) + np.cos(x[:, 1]) + rng.normal(0, 0.2, count)


def fit(device: str, steps: int) -> tuple[dict[str, Any], float]:
    """The kernel's parameters, and their log marginal likelihood."""
    start = {"signal": np.zeros(()), "length": np.zeros(2), "noise": np.zeros(())}
    params, (x, y) = pa.to_device((start, observations()), device, dtype="float32")
    state = optim.setup(optim.Adam(lr=optim.Cosine(0.3, steps), betas=(0.8, 0.9)), params)
    for _ in range(steps):
        _, grads = pa.value_and_grad(lambda params: -log_likelihood(params, x, y))(params)
        state, params = optim.update(state, params, grads)
    params, value = pa.to_device((params, log_likelihood(params, x, y)), "numpy")
    return pa.fmap(np.exp, params), float(value)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args(argv)
    try:
        params, value = fit(args.device, args.steps)
    except pa.PortarrError as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    for name, found in params.items():
        print(f"{name}: {np.round(found, 3)}")
    print(f"log marginal likelihood on {args.device}: {value:.3f}")


if __name__ == "__main__":
    main()

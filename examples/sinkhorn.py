"""Optimal transport between two point clouds, and its gradient, on any backend.

pip install examples/entropic-transport
python examples/sinkhorn.py --device jax:cpu:0 --plot transport.png

It calls that library's compiled function under `vmap` and `value_and_grad`.
"""

import argparse
import math
from typing import Any

import numpy as np

import portarr as pa
from entropic_transport import transport

STRENGTHS = 0.05, 0.2, 1.0


def loss(x: Any, y: Any, strength: Any) -> tuple[Any, Any]:
    cost, plan, _ = transport(x, y, strength)
    return cost, plan


solve = pa.compile(pa.vmap(pa.value_and_grad(loss, has_aux=True), in_axes=(None, None, 0)))
"""For each strength: the cost and the plan, and the cost's gradient by the first cloud."""


def clouds(n: int = 40, m: int = 50) -> tuple[Any, Any]:
    """A blob, and an arc around it."""
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, math.pi, m)
    arc = np.stack([np.cos(angles), np.sin(angles)], axis=1) + rng.normal(0, 0.04, (m, 2))
    return rng.normal(0, 0.2, (n, 2)), arc


def draw(path: str, x: Any, y: Any, plans: Any, gradients: Any) -> None:
    from matplotlib.collections import LineCollection
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(STRENGTHS), 3.2), layout="constrained")
    pairs = np.stack(np.broadcast_arrays(x[:, None], y[None]), axis=2).reshape(-1, 2, 2)
    panels = figure.subplots(1, len(STRENGTHS))
    for axes, strength, plan, gradient in zip(panels, STRENGTHS, plans, gradients, strict=True):
        shades = (plan / plans.max()).ravel()
        axes.add_collection(LineCollection(pairs, colors="grey", alpha=shades, linewidths=0.7))
        axes.scatter(*x.T, s=12, zorder=2)
        axes.scatter(*y.T, s=12, zorder=2)
        axes.quiver(*x.T, *-gradient.T, color="C0", width=0.004, zorder=3)
        axes.set(title=f"strength {strength}: plan, and descent", aspect="equal")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("--plot", metavar="FILE", help="draw the plans and the gradients")
    args = parser.parse_args(argv)
    x, y = clouds()
    try:
        given = pa.to_device((x, y, np.array(STRENGTHS)), args.device, dtype="float32")
        (costs, plans), gradients = pa.to_device(solve(*given), "numpy")
        for strength, cost, gradient in zip(STRENGTHS, costs, gradients, strict=True):
            print(f"strength {strength}: cost {cost:.4f}, slope {np.linalg.norm(gradient):.4f}")
        if args.plot:
            draw(args.plot, x, y, plans, gradients)
    except (pa.PortarrError, OSError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

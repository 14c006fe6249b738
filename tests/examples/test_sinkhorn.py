import functools

import numpy as np
import pytest
import torch

import portarr as pa
from examples import sinkhorn
from portarr_conformance import assert_close


@functools.cache
def unrolled(strength):
    """The cost, the plan and the gradient through 300 plain iterations, by torch in float64."""
    x, y = map(torch.tensor, sinkhorn.clouds())
    distances = torch.cdist(x.requires_grad_(), y) ** 2
    kernel, v = torch.exp(-distances / strength), torch.ones(len(y), dtype=x.dtype)
    for _ in range(300):
        u = 1 / len(x) / (kernel @ v)
        v = 1 / len(y) / (u @ kernel)
    plan = u[:, None] * kernel * v
    cost = torch.sum(plan * (distances + strength * torch.log(plan * plan.numel())))
    return cost.detach(), plan.detach(), torch.autograd.grad(cost, x)[0]


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
def test_the_implicit_gradient_is_that_of_the_unrolled_loop(device):
    given = pa.to_device(
        (*sinkhorn.clouds(), np.array(sinkhorn.STRENGTHS)), device, dtype="float32"
    )
    (costs, plans), gradients = sinkhorn.solve(*given)
    expected = [*map(torch.stack, zip(*map(unrolled, sinkhorn.STRENGTHS), strict=True))]
    assert_close([costs, plans, gradients], expected, rtol=1e-3, atol=1e-5)


def test_it_prints_and_draws(tmp_path, capsys):
    sinkhorn.main(["--plot", str(tmp_path / "plans.png")])
    assert f"strength 0.2: cost {unrolled(0.2)[0]:.4f}" in capsys.readouterr().out
    assert (tmp_path / "plans.png").read_bytes().startswith(b"\x89PNG")

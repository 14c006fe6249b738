"""Whole training steps of the examples on NumPy, beside the same steps in plain torch."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import portarr as pa
from benchmarks.harness import Row, Work, compare, show
from examples import digits, transformer


def torch_digits(params: Any, images: Any, labels: Any) -> Any:
    x = F.relu(F.conv2d(images, *params["conv1"], padding=1))
    x = F.relu(F.max_pool2d(F.conv2d(x, *params["conv2"], padding=1), 2))
    return F.cross_entropy(F.linear(x.flatten(1), *params["dense"]), labels)


def torch_transformer(params: Any, inputs: Any, targets: Any) -> Any:
    x = F.embedding(inputs, params["embed"]) + params["position"]
    width = x.shape[-1:]
    for block in params["blocks"]:
        qkv = F.linear(F.layer_norm(x, width, *block["norm1"]), *block["qkv"])
        heads = qkv.reshape(*x.shape[:2], 3, -1, transformer.HEAD).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True).transpose(1, 2)
        x = x + F.linear(mixed.reshape(x.shape), *block["mix"])
        hidden = F.gelu(F.linear(F.layer_norm(x, width, *block["norm2"]), *block["up"]))
        x = x + F.linear(hidden, *block["down"])
    logits = F.linear(F.layer_norm(x, width, *params["norm"]), params["head"])
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def torch_step(
    loss: Callable[..., Any], params: Any, batch: Any, rule: Any, **options: Any
) -> Work:
    """A step in which portarr has no part, on a copy of `params`."""
    params = pa.fmap(lambda x: torch.tensor(x, requires_grad=True), params)
    inputs, targets = torch.tensor(batch[0]), torch.tensor(batch[1]).long()
    optimiser = rule(pa.leaves(params), **options)

    def step() -> Any:
        optimiser.zero_grad()
        value = loss(params, inputs, targets)
        value.backward()
        optimiser.step()
        return value.detach()

    return step


def _row(work: str, ours: Work, theirs: Callable[..., Work], target: float | None) -> Row:
    peers = {"torch": theirs(), "torch, fused optimiser": theirs(fused=True)}
    # Both do the same work, if they have the same losses after the same steps.
    for _ in range(3):
        losses = [pa.to_device(step(), "numpy") for step in (ours, *peers.values())]
        np.testing.assert_allclose(np.asarray(losses[1:]), np.asarray(losses[0]), rtol=1e-3)
    return compare(work, ours, peers, target, rounds=15)


def digits_row(device: str, target: float | None) -> Row:
    params, run = digits.new_run("numpy").params, digits.new_run(device)
    batch = [x[: digits.BATCH] for x in digits.dataset()[0]]
    moved = pa.to_device(batch, device)
    return _row(
        f"training step, digits net, {device}",
        lambda: digits.step(run, *moved),
        lambda **kw: torch_step(torch_digits, params, batch, torch.optim.Adam, lr=digits.LR, **kw),
        target,
    )


def transformer_row(device: str, width: int, depth: int, target: float | None) -> Row:
    params = transformer.new_params(width, depth)
    run = transformer.new_run(params, device, lr=1e-4)
    batch = transformer.batch(transformer.MANUAL, run.rng)
    moved = pa.to_device(batch, device)
    return _row(
        f"training step, transformer of {depth} × {width}, {device}",
        lambda: transformer.step(run, *moved),
        lambda **kw: torch_step(torch_transformer, params, batch, torch.optim.AdamW, lr=1e-4, **kw),
        target,
    )


def chain_row() -> Row:
    def chain(x: Any) -> Any:
        for _ in range(5000):
            x = x * 0.5 + 1
        return x.sum()

    x, tensor = np.ones(4), torch.ones(4, dtype=torch.float64, requires_grad=True)
    return compare(
        "gradient of 10,000 tiny operations, numpy",
        lambda: pa.value_and_grad(chain)(x),
        {"torch": lambda: torch.autograd.grad(chain(tensor), tensor)},
    )


def rows() -> Iterator[Row]:
    yield digits_row("numpy", 1.0)
    yield transformer_row("numpy", 128, 2, 1.5)
    yield transformer_row("numpy", 256, 2, 1.5)
    yield digits_row("torch:cpu", None)
    yield transformer_row("torch:cpu", 128, 2, None)
    yield chain_row()


if __name__ == "__main__":
    show(rows())

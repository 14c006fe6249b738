"""Train a small convolutional net on scikit-learn's digits, on any backend.

python examples/digits.py --device torch:cpu
python examples/digits.py --device numpy --epochs 3 --save run.safetensors
python examples/digits.py --device mlx --resume run.safetensors
"""

import argparse
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import portarr as pa
from portarr import optim

BATCH, LR = 64, 8e-3


@dataclass
class Run:
    """All that training needs to go on. It is an ordinary class, registered with nothing."""

    params: Any
    state: Any
    rng: np.random.Generator
    epoch: int = 0


def forward(params: Any, images: Any) -> Any:
    x = pa.relu(pa.conv(images, *params["conv1"], padding=1))
    x = pa.relu(pa.max_pool(pa.conv(x, *params["conv2"], padding=1), 2))
    return pa.linear(pa.namespace(x).reshape(x, (x.shape[0], -1)), *params["dense"])


def loss(params: Any, images: Any, labels: Any) -> Any:
    return pa.cross_entropy(forward(params, images), labels)


@pa.compile
def descend(params: Any, state: Any, images: Any, labels: Any) -> tuple[Any, Any, Any]:
    value, grads = pa.value_and_grad(loss)(params, images, labels)
    state, params = optim.update(state, params, grads, inplace=True)
    return params, state, value


def step(run: Run, images: Any, labels: Any) -> Any:
    run.params, run.state, value = descend(run.params, run.state, images, labels)
    return value


def new_run(device: str) -> Run:
    rng = np.random.default_rng(0)

    def layer(*shape: int) -> tuple[Any, Any]:
        weight = rng.normal(0, math.sqrt(2 / math.prod(shape[1:])), shape)
        return weight, np.zeros(shape[0])

    params = {"conv1": layer(16, 1, 3, 3), "conv2": layer(32, 16, 3, 3), "dense": layer(10, 512)}
    params = pa.to_device(params, device, dtype="float32")
    return Run(params, optim.setup(optim.Adam(lr=LR), params), rng)


def dataset() -> tuple[Any, Any]:
    """Images and labels to train on, and a fifth of them held out."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, None] / 16 - 0.3).astype(np.float32)
    labels = digits.target[order].astype(np.int32)
    held_out = len(labels) // 5
    return (images[held_out:], labels[held_out:]), (images[:held_out], labels[:held_out])


def train(args: argparse.Namespace) -> None:
    (images, labels), (test_images, test_labels) = dataset()
    run = new_run(args.device)
    if args.resume:
        run = pa.load(args.resume, like=run)

    while run.epoch < args.epochs:
        order = run.rng.permutation(len(labels))
        batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
        losses = [step(run, *pa.to_device((images[i], labels[i]), args.device)) for i in batches]
        run.epoch += 1
        mean = np.mean(pa.to_device(losses, "numpy"))
        print(f"epoch {run.epoch}/{args.epochs} on {args.device}: loss {mean:.4f}", flush=True)
    if args.save:
        pa.save(args.save, run)

    logits = pa.to_device(forward(run.params, pa.to_device(test_images, args.device)), "numpy")
    print(f"test accuracy: {np.mean(logits.argmax(axis=1) == test_labels):.2f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("--epochs", type=int, default=6, help="in all, resumed ones included")
    parser.add_argument("--save", metavar="PATH", help="write a checkpoint at the end")
    parser.add_argument("--resume", metavar="PATH", help="go on from a checkpoint of any device")
    try:
        train(parser.parse_args(argv))
    except (pa.PortarrError, OSError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

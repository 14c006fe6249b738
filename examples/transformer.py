"""Fine-tune a small transformer with tied embeddings, changing backend half-way.

It learns Python's own reference manual byte by byte, and is then tuned on the Zen of Python:
first on one device, then from a checkpoint on another. A run on the second device alone has the
same losses.
"""

import argparse
import codecs
import contextlib
import io
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import portarr as pa
from portarr import optim

with contextlib.redirect_stdout(io.StringIO()):  # it prints itself
    import this

MANUAL, ZEN = "".join(topics.values()), codecs.decode(this.s, "rot13")
VOCABULARY, HEAD, CONTEXT, BATCH = 128, 32, 64, 16


@dataclass
class Run:
    params: Any
    state: Any
    rng: np.random.Generator


def new_params(width: int = 128, depth: int = 2) -> Any:
    rng = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Any:
        return rng.normal(0, 0.02, (rows, columns))

    def block() -> Any:
        return {
            "norm1": (np.ones(width), np.zeros(width)),
            "qkv": (matrix(3 * width, width), None),
            "mix": (matrix(width, width), np.zeros(width)),
            "norm2": (np.ones(width), np.zeros(width)),
            "up": (matrix(4 * width, width), np.zeros(4 * width)),
            "down": (matrix(width, 4 * width), np.zeros(width)),
        }

    table = matrix(VOCABULARY, width)
    params = {
        "embed": table,
        "position": matrix(CONTEXT, width),
        "blocks": [block() for _ in range(depth)],
        "norm": (np.ones(width), np.zeros(width)),
        "head": table,  # the same array: it has one optimiser state, and is saved once
    }
    return pa.to_device(params, "numpy", dtype="float32")


def loss(params: Any, inputs: Any, targets: Any) -> Any:
    x = pa.embedding(params["embed"], inputs) + params["position"]
    xp = pa.namespace(x)
    for block in params["blocks"]:
        qkv = pa.linear(pa.layer_norm(x, *block["norm1"]), *block["qkv"])
        heads = xp.permute_dims(xp.reshape(qkv, (*x.shape[:2], 3, -1, HEAD)), (2, 0, 3, 1, 4))
        mixed = xp.permute_dims(pa.attention(*xp.unstack(heads), causal=True), (0, 2, 1, 3))
        x = x + pa.linear(xp.reshape(mixed, x.shape), *block["mix"])
        hidden = pa.gelu(pa.linear(pa.layer_norm(x, *block["norm2"]), *block["up"]))
        x = x + pa.linear(hidden, *block["down"])
    return pa.cross_entropy(pa.linear(pa.layer_norm(x, *params["norm"]), params["head"]), targets)


@pa.compile
def descend(params: Any, state: Any, inputs: Any, targets: Any) -> tuple[Any, Any, Any]:
    value, grads = pa.value_and_grad(loss)(params, inputs, targets)
    state, params = optim.update(state, params, grads, inplace=True)
    return params, state, value


def step(run: Run, inputs: Any, targets: Any) -> Any:
    run.params, run.state, value = descend(run.params, run.state, inputs, targets)
    return value


def new_run(params: Any, device: str, lr: float) -> Run:
    params = pa.to_device(params, device, copy=True)
    return Run(params, optim.setup(optim.AdamW(lr=lr), params), np.random.default_rng(1))


def batch(text: str, rng: np.random.Generator) -> tuple[Any, Any]:
    """Passages of `text`, and the same passages one byte on."""
    tokens = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)
    places = rng.integers(len(tokens) - CONTEXT, size=(BATCH, 1)) + np.arange(CONTEXT)
    return tokens[places], tokens[places + 1]


def train(run: Run, text: str, steps: int) -> list[float]:
    values = [step(run, *pa.adapt(batch(text, run.rng), run.params)) for _ in range(steps)]
    return [float(value) for value in pa.to_device(values, "numpy")]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", default="numpy", metavar="DEVICE")
    parser.add_argument("--then", default="torch:cpu", metavar="DEVICE")
    parser.add_argument("--steps", type=int, default=15, help="on each of the two devices")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be above 0")
    try:
        for device in args.first, args.then:  # now, and not after half of the training
            pa.Device(device)
    except pa.DeviceError as error:
        parser.error(str(error))

    base = new_run(new_params(), args.first, lr=1e-3)
    curve = train(base, MANUAL, 2 * args.steps)
    print(f"pretrained on {args.first}: loss {curve[0]:.4f} to {curve[-1]:.4f}")

    run = new_run(base.params, args.first, lr=5e-4)
    curve = train(run, ZEN, args.steps)
    with tempfile.TemporaryDirectory() as folder:
        pa.save(Path(folder, "run.safetensors"), run)
        run = pa.load(Path(folder, "run.safetensors"), like=run, device=args.then)
    curve += train(run, ZEN, args.steps)

    alone = train(new_run(base.params, args.then, lr=5e-4), ZEN, 2 * args.steps)
    for i, (moved, stayed) in enumerate(zip(curve, alone, strict=True)):
        device = args.first if i < args.steps else args.then
        print(f"step {i + 1:3} on {device}: loss {moved:.4f}; on {args.then} alone {stayed:.4f}")
    print(f"embeddings still tied: {run.params['embed'] is run.params['head']}")
    print(f"largest difference: {np.max(np.abs(np.subtract(curve, alone))):.1e}")


if __name__ == "__main__":
    main()

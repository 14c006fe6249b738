"""Classify images with ResNet-18, or fine-tune it, from one source on every backend.

python examples/resnet.py --device torch:cpu cat.jpg
python examples/resnet.py --train pets/ --steps 20 --save run.safetensors
python examples/resnet.py --train pets/ --steps 40 --resume run.safetensors --device mlx cat.jpg

`pets/` has a folder of images for each class. A step's batch and its dropout depend only on the
seed and the step's number, so a resumed run has the losses of an unbroken one, on any backend.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import portarr as pa
from portarr import optim

MODEL = "timm/resnet18.a1_in1k"
NAMES = "microsoft/resnet-50"  # whose configuration names ImageNet's classes
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
CROP = 0.95
DROPOUT, LR = 0.2, 0.01

Array = Any
Arrays = dict[str, Array]  # under the names that torchvision and timm use


@dataclass
class Run:
    """A model, and all that its training needs to go on."""

    params: Arrays
    statistics: Arrays
    """The running means and variances of the batch norms."""
    state: Any
    key: Array
    classes: list[str]
    size: int
    step: int = 0


def load_weights(path: str | None = None) -> tuple[Arrays, Arrays]:
    """The parameters and the statistics, on NumPy. With no path they are `MODEL`'s (47 MB)."""
    file = pa.load(path or hf_hub_download(MODEL, "model.safetensors"))
    params = {name: x for name, x in file.items() if name.endswith((".weight", ".bias"))}
    return params, {name: x for name, x in file.items() if ".running_" in name}


def forward(
    params: Arrays, statistics: Arrays, images: Array, key: Array = None
) -> tuple[Array, Arrays]:
    """The logits and the new statistics. A key puts the model in training mode."""
    statistics = dict(statistics)

    def normed(x: Array, conv: str, norm: str, stride: int = 1) -> Array:
        w = params[f"{conv}.weight"]
        mean, var = f"{norm}.running_mean", f"{norm}.running_var"
        x = pa.conv(x, w, stride=stride, padding=w.shape[-1] // 2)
        arrays = statistics[mean], statistics[var], params[f"{norm}.weight"], params[f"{norm}.bias"]
        if key is None:
            return pa.batch_norm(x, *arrays)
        x, statistics[mean], statistics[var] = pa.batch_norm_train(x, *arrays)
        return x

    x = pa.max_pool(pa.relu(normed(images, "conv1", "bn1", 2)), 3, stride=2, padding=1)
    for block in sorted(name[: -len(".bn2.bias")] for name in params if name.endswith(".bn2.bias")):
        halves = f"{block}.downsample.0.weight" in params
        y = pa.relu(normed(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        if halves:
            x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = pa.relu(x + normed(y, f"{block}.conv2", f"{block}.bn2"))
    x = pa.namespace(x).mean(x, axis=(2, 3))
    x = x if key is None else pa.dropout(x, DROPOUT, key)
    return pa.linear(x, params["fc.weight"], params["fc.bias"]), statistics


@pa.compile
def infer(params: Arrays, statistics: Arrays, images: Array) -> Array:
    """The logits of images of shape `(batch, 3, height, width)`."""
    return forward(params, statistics, images)[0]


def loss(
    params: Arrays, statistics: Arrays, images: Array, labels: Array, key: Array
) -> tuple[Array, Arrays]:
    logits, statistics = forward(params, statistics, images, key)
    return pa.cross_entropy(logits, labels), statistics


@pa.compile
def descend(
    params: Arrays, statistics: Arrays, state: Any, images: Array, labels: Array, key: Array
) -> tuple[Arrays, Arrays, Any, Array]:
    """One step of training: the new parameters, statistics and optimiser state, and the loss."""
    both = pa.value_and_grad(loss, has_aux=True)
    (value, statistics), grads = both(params, statistics, images, labels, key)
    state, params = optim.update(state, params, grads, inplace=True)
    return params, statistics, state, value


def new_run(params: Arrays, statistics: Arrays, classes: list[str], size: int, seed: int) -> Run:
    """The model with a new last layer for these classes, on NumPy."""
    head, key = pa.random.split(pa.random.key(seed))
    weight = 0.01 * pa.random.normal(head, (len(classes), params["fc.weight"].shape[1]))
    params = params | {"fc.weight": weight, "fc.bias": np.zeros(len(classes), np.float32)}
    state = optim.setup(optim.SGD(lr=LR, momentum=0.9), params)
    return Run(params, statistics, state, key, classes, size)


def read(path: Path, size: int) -> Array:
    """The middle of an image, as the model was evaluated on it: `(3, size, size)`."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file).convert("RGB")
    side = min(image.size) * CROP
    left, top = (image.width - side) / 2, (image.height - side) / 2
    image = image.resize(
        (size, size), Image.Resampling.BICUBIC, (left, top, left + side, top + side)
    )
    return np.moveaxis((np.asarray(image, np.float32) / 255 - MEAN) / STD, -1, 0)


def labelled(folder: Path) -> list[Path]:
    """The images in the folder's own folders, whose names are their classes."""
    known = Image.registered_extensions()
    paths = sorted(path for path in folder.glob("*/*") if path.suffix.lower() in known)
    if len({path.parent for path in paths}) < 2:
        raise ValueError(f"{folder} must hold a folder of images for each of two or more classes")
    return paths


def train(run: Run, paths: Sequence[Path], steps: int, batch: int) -> None:
    if unknown := {path.parent.name for path in paths} - set(run.classes):
        raise ValueError(f"the run has the classes {run.classes}, and not {sorted(unknown)}")
    device = pa.device_of(run.params)
    while run.step < steps:
        picking, dropping = pa.random.split(pa.random.fold_in(run.key, run.step))
        order = pa.to_device(pa.random.permutation(picking, len(paths)), "numpy")
        picked = [paths[i] for i in order[:batch]]
        images = np.stack([read(path, run.size) for path in picked])
        labels = np.array([run.classes.index(path.parent.name) for path in picked], np.int32)
        run.params, run.statistics, run.state, value = descend(
            run.params, run.statistics, run.state, *pa.to_device((images, labels), device), dropping
        )
        run.step += 1
        print(f"step {run.step}/{steps} on {device}: loss {float(value):.5f}", flush=True)


def imagenet_classes() -> list[str]:
    names = json.loads(Path(hf_hub_download(NAMES, "config.json")).read_text())["id2label"]
    return [names[str(i)] for i in range(len(names))]


def classify(params: Arrays, statistics: Arrays, classes: list[str], image: Array) -> str:
    """The three likeliest classes."""
    logits = infer(params, statistics, pa.adapt(image[None], like=params))
    best = pa.to_device(pa.top_k(pa.softmax(logits[0, :]), min(3, len(classes))), "numpy")
    return "; ".join(f"{share:.1%} {classes[i]}" for share, i in zip(*best, strict=True))


def work(args: argparse.Namespace) -> None:
    device, paths = pa.Device(args.device), labelled(args.train) if args.train else []
    weights = load_weights(args.weights)
    if args.train or args.resume:
        classes = sorted({path.parent.name for path in paths})
        if args.resume:
            classes = pa.load(args.resume)["classes"]
        run = pa.to_device(new_run(*weights, classes, args.size, args.seed), device)
        run = pa.load(args.resume, like=run) if args.resume else run
        if args.train:
            train(run, paths, args.steps, args.batch)
        if args.save:
            pa.save(args.save, run)
        model, size = (run.params, run.statistics, run.classes), run.size
    else:
        model, size = (*pa.to_device(weights, device), imagenet_classes()), args.size
    for path in args.images:
        print(f"{path}: {classify(*model, read(path, size))}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE")
    parser.add_argument("--device", default="numpy", help="such as torch:cpu, mlx or jax:cpu:0")
    parser.add_argument("--weights", metavar="PATH", help="an ImageNet ResNet-18 or ResNet-34")
    parser.add_argument("--size", type=int, default=224, help="the side of an image, in pixels")
    parser.add_argument("--train", type=Path, metavar="FOLDER", help="fine-tune on these images")
    parser.add_argument("--steps", type=int, default=20, help="in all, resumed ones included")
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="PATH", help="write a checkpoint after training")
    parser.add_argument("--resume", metavar="PATH", help="start from a checkpoint of any device")
    args = parser.parse_args(argv)
    if not args.train and (args.save or not args.images):
        parser.error("give --train, or else an image and no --save")
    if min(args.size, args.batch) < 1:
        parser.error("--size and --batch must be above 0")
    try:
        work(args)
    except (pa.PortarrError, OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()

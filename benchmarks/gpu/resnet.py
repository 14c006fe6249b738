"""A training step of ResNet-18: activations in bfloat16 with channels last, weights in float32."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import portarr as pa
from benchmarks.gpu.weights import Weights
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, place_of
from portarr import optim

LR, MOMENTUM = 0.02, 0.9


def new_model(weights: Weights, widths: Sequence[int], classes: int) -> tuple[Any, Any]:
    """The parameters, and the running statistics of each convolution's batch norm."""
    sizes = {"stem": (widths[0], 3, 7)}
    for n, (before, width) in enumerate(itertools.pairwise(widths)):
        sizes |= {f"{n}a": (width, before, 3), f"{n}b": (width, width, 3)}
        sizes |= {f"{n}skip": (width, before, 1)} if width != before else {}
    params, statistics = {}, {}
    for name, (out, into, side) in sizes.items():
        filters = weights.normal(out, into, side, side, scale=(2 / out) ** 0.5 / side)
        params[name] = filters, weights.full(out, 1), weights.full(out, 0)
        statistics[name] = weights.full(out, 0), weights.full(out, 1)
    head = weights.normal(classes, widths[-1], scale=0.02), weights.full(classes, 0)
    return params | {"head": head}, statistics


def blocks(params: Any, x: Any, normed: Callable[..., Any], relu: Callable[..., Any]) -> Any:
    """The residual blocks, in any library. `normed` is a convolution and its batch norm."""
    for n in (name[:-1] for name in params if name.endswith("a")):
        halves = f"{n}skip" in params
        y = normed(relu(normed(x, f"{n}a", 1 + halves)), f"{n}b", 1)
        x = relu(y + (normed(x, f"{n}skip", 2) if halves else x))
    return x


def loss(params: Any, statistics: Any, images: Any, labels: Any) -> Any:
    xp, moved = pa.namespace(images), dict(statistics)

    def normed(x: Any, name: str, stride: int) -> Any:
        w, *affine = params[name]
        w = xp.astype(w, x.dtype)
        y = pa.conv(x, w, stride=stride, padding=w.shape[-1] // 2, channels_last=True)
        y, mean, var = pa.batch_norm_train(y, *statistics[name], *affine, channels_last=True)
        moved[name] = mean, var
        return xp.astype(y, x.dtype)

    x = pa.relu(normed(pa.to_device(images, pa.device_of(images), dtype="bfloat16"), "stem", 2))
    x = blocks(params, pa.max_pool(x, 3, stride=2, padding=1, channels_last=True), normed, pa.relu)
    logits = pa.linear(xp.mean(x, axis=(1, 2)), *(xp.astype(a, x.dtype) for a in params["head"]))
    return pa.cross_entropy(xp.astype(logits, xp.float32), labels), moved


def in_portarr(device: str, *args: Any) -> Work:
    @pa.compile
    def descend(state: Any, params: Any, statistics: Any, batch: Any) -> Any:
        (value, moved), grads = pa.value_and_grad(loss, has_aux=True)(params, statistics, *batch)
        return *optim.update(state, params, grads, inplace=True), moved, value

    params, statistics, batch = pa.to_device(args, device, copy=True)
    state = optim.setup(optim.SGD(lr=LR, momentum=MOMENTUM), params)

    def work() -> Any:
        nonlocal state, params, statistics
        state, params, statistics, value = descend(state, params, statistics, batch)
        return value

    return work


def in_torch(place: str, mode: str, params: Any, statistics: Any, batch: Any) -> Work:
    import torch
    import torch.nn.functional as F

    torch.backends.cudnn.benchmark = True
    statistics = pa.to_device(statistics, f"torch:{place}", copy=True)
    for x in pa.leaves(statistics):  # or a write to it would rule out CUDA graphs
        torch._dynamo.mark_static_address(x)

    def loss(params: Any, images: Any, labels: Any) -> Any:
        def normed(x: Any, name: str, stride: int) -> Any:
            w, *affine = params[name]
            y = F.conv2d(x, w.to(memory_format=torch.channels_last), None, stride, w.shape[-1] // 2)
            return F.batch_norm(y, *statistics[name], *affine, training=True)

        with torch.autocast(images.device.type, torch.bfloat16):
            x = F.max_pool2d(normed(images.movedim(-1, 1), "stem", 2).relu(), 3, 2, 1)
            logits = F.linear(blocks(params, x, normed, F.relu).mean((2, 3)), *params["head"])
            return F.cross_entropy(logits.float(), labels)

    rule = partial(torch.optim.SGD, lr=LR, momentum=MOMENTUM, fused=True)
    return by_hand("torch").step(loss, rule, params, batch, place, mode)


def workload(device: str, toy: bool) -> Workload:
    count, side, classes = (4, 16, 10) if toy else (128, 224, 1000)
    widths = (4, 8) if toy else (64, 64, 64, 128, 128, 256, 256, 512, 512)
    weights, place = Weights(), place_of(device)
    batch = weights.normal(count, side, side, 3), weights.ids(classes, count)
    args = *new_model(weights, widths, classes), batch
    peers = {
        "torch.compile": partial(in_torch, place, "default", *args),
        "torch.compile with CUDA graphs": partial(in_torch, place, "reduce-overhead", *args),
    }
    name = f"training step, ResNet-{2 * len(widths)}, batch of {count}, bfloat16"
    return Workload(name, in_portarr(device, *args), dict(peers), 1.1, tolerance=3e-3)

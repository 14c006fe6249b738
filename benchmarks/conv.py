"""Convolution on NumPy beside torch, and its working memory."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional as F

import portarr as pa
from benchmarks.harness import Row, compare, memory, show

# Channels in and out, the input's side, the window and its stride.
RESNET_18 = [
    (3, 64, 224, 7, 2),
    (64, 64, 56, 3, 1),
    (64, 128, 56, 3, 2),
    (64, 128, 56, 1, 2),
    (128, 128, 28, 3, 1),
    (128, 256, 28, 3, 2),
    (128, 256, 28, 1, 2),
    (256, 256, 14, 3, 1),
    (256, 512, 14, 3, 2),
    (256, 512, 14, 1, 2),
    (512, 512, 7, 3, 1),
]


def layer(
    batch: int,
    sizes: tuple[int, int, int, int, int],
    target: float | None = None,
    *,
    groups: int = 1,
    last: bool = False,
    gradient: bool = False,
) -> Row:
    ins, outs, side, window, stride = sizes
    rng = np.random.default_rng(0)
    x = rng.standard_normal(
        (batch, side, side, ins) if last else (batch, ins, side, side), np.float32
    )
    w = rng.standard_normal((outs, ins // groups, window, window), np.float32)
    options = {"stride": stride, "padding": window // 2, "groups": groups}
    conv = partial(
        pa.conv, x, w, stride=stride, padding=window // 2, groups=groups, channels_last=last
    )
    dy = conv()
    tx, tdy = (torch.from_numpy(a).movedim(-1 if last else 1, 1) for a in (x, dy))
    tw = torch.from_numpy(w)
    kind = ", depthwise" * (groups > 1) + ", channels last" * last
    name = f"{window}×{window} stride {stride}, {x.shape} to {outs} channels{kind}"
    if not gradient:
        return compare(f"conv {name}", conv, {"torch": lambda: F.conv2d(tx, tw, **options)}, target)
    y = F.conv2d(tx.requires_grad_(), tw.requires_grad_(), **options)
    peer = {"torch": lambda: torch.autograd.grad(y, (tx, tw), tdy, retain_graph=True)}
    return compare(
        f"conv_grad {name}", lambda: pa.conv_grad(dy, x, w, **conv.keywords), peer, target
    )


def rows() -> Iterator[Row]:
    for batch in (1, 16):
        for sizes in RESNET_18:
            yield layer(batch, sizes, 1.5)
    for sizes in RESNET_18[1::3]:
        yield layer(16, sizes, 1.5, last=True)
    for sizes in RESNET_18[1::3]:
        yield layer(16, sizes, gradient=True)
    for gradient in (False, True):
        yield layer(64, (1, 16, 8, 3, 1), gradient=gradient)
        yield layer(64, (16, 32, 8, 3, 1), gradient=gradient)
        yield layer(16, (144, 144, 28, 3, 1), 1.0, groups=144, gradient=gradient)

    x, w = np.ones((160, 64, 56, 56), np.float32), np.ones((64, 64, 3, 3), np.float32)
    yield memory(f"conv 3×3 on {x.shape}", partial(pa.conv, padding=1), x, w)
    yield memory(f"conv_grad 3×3 on {x.shape}", partial(pa.conv_grad, padding=1), x.copy(), x, w)


if __name__ == "__main__":
    show(rows())

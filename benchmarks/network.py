"""Network operations on NumPy against torch's, and the memory that they work in."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import portarr as pa
from benchmarks.harness import Row, compare, memory, show

Function = Callable[..., Any]
Shape = tuple[int, ...]


def _arrays(*shapes: Shape) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _timed(
    work: str, ours: Function, theirs: Function, target: float | None, *shapes: Shape
) -> Row:
    arrays = _arrays(*shapes)
    peers = {"torch": partial(theirs, *map(torch.from_numpy, arrays))}
    return compare(f"{work}, {shapes[0]}, NumPy", partial(ours, *arrays), peers, target)


def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def times() -> Iterator[Row]:
    for shape in (8, 32, 1536), (32, 128, 1536):
        yield _timed("gelu", pa.gelu, functional.gelu, 1.25, shape)
    rough = partial(pa.gelu, approximate=True), partial(functional.gelu, approximate="tanh")
    yield _timed("gelu, tanh form", *rough, 1.25, (32, 32, 1536))
    for scores, axis in [
        ((32, 12, 128, 128), -1),
        ((32, 12, 32, 32), -1),
        ((50_000, 10), -1),
        ((64, 30_522), -1),
        ((8, 21, 128, 128), 1),
    ]:
        both = partial(pa.softmax, axis=axis), partial(torch.softmax, dim=axis)
        yield _timed(f"softmax along axis {axis}", *both, 1.25, scores)
    yield _timed(
        "log_softmax", pa.log_softmax, partial(torch.log_softmax, dim=-1), None, (512, 4096)
    )
    for states in (32, 32, 384), (32, 128, 384), (8, 128, 4096), (32, 512, 64):
        yield _timed("layer_norm", pa.layer_norm, _layer_norm, 1.25, states, *[states[-1:]] * 2)
    yield _timed("linear", pa.linear, functional.linear, None, (32, 32, 384), (1536, 384), (1536,))
    for heads, causal in (
        ((32, 12, 32, 32), False),
        ((32, 12, 128, 32), False),
        ((1, 8, 2048, 64), True),
    ):
        ours = partial(pa.attention, causal=causal)
        theirs = partial(functional.scaled_dot_product_attention, is_causal=causal)
        yield _timed("causal " * causal + "attention", ours, theirs, None, heads, heads, heads)


def on_torch() -> Iterator[Row]:
    """The calls in which torch's CPU tensors take a kernel."""
    x = torch.from_numpy(*_arrays((50_000, 10)))
    for work, ours, theirs in [
        ("softmax", partial(pa.softmax, x), partial(torch.softmax, x, -1)),
        (
            "gelu, tanh form",
            partial(pa.gelu, x, True),
            partial(functional.gelu, x, approximate="tanh"),
        ),
    ]:
        yield compare(f"{work}, {tuple(x.shape)}, torch:cpu", ours, {"torch": theirs})


def _memory(work: str, ours: Function, *arrays: Any) -> Row:
    return memory(f"{work}, {arrays[0].shape}", ours, *arrays)


def working_memory() -> Iterator[Row]:
    """At ten times the batch or the length of the timed rows."""
    yield _memory("gelu", pa.gelu, *_arrays((320, 128, 1536)))
    yield _memory("softmax", pa.softmax, *_arrays((320, 12, 128, 128)))
    yield _memory("layer_norm", pa.layer_norm, *_arrays((320, 128, 384), (384,), (384,)))
    yield _memory("linear", pa.linear, *_arrays((320, 32, 384), (1536, 384), (1536,)))
    yield _memory("cross_entropy", pa.cross_entropy, *_arrays((640, 30_522)), np.arange(640))
    causal = partial(pa.attention, causal=True)
    yield _memory("causal attention", causal, *_arrays(*[(1, 8, 20_480, 64)] * 3))


def rows() -> Iterator[Row]:
    yield from times()
    yield from on_torch()
    yield from working_memory()


if __name__ == "__main__":
    show(rows())

"""Optimiser steps, against the GPU's bandwidth and torch's own."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

import portarr as pa
from benchmarks.gpu.timing import in_turn, kernel_row
from benchmarks.harness import Row, Work
from benchmarks.shapes import minilm
from benchmarks.workloads import place_of
from portarr import optim

UNFUSED = ["RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta"]


def our_step(rule: optim.Rule, shapes: Sequence[Any], place: str, device: str) -> Work:
    params, grads = (
        pa.to_device([torch.randn(shape, device=place) for shape in shapes], device)
        for _ in range(2)
    )
    state = optim.setup(rule, params)

    def step() -> None:
        nonlocal state, params
        state, params = optim.update(state, params, grads, inplace=True)

    return step


def torch_step(name: str, shapes: Sequence[Any], place: str, **options: bool) -> Work:
    params = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
    for x in params:
        x.grad = torch.randn_like(x)
    return getattr(torch.optim, name)(params, **options).step


def rows(device: str, toy: bool) -> Iterator[Row]:
    place, large = place_of(device), [(50, 40) if toy else (5000, 4000)] * 20
    shapes = [(8, 4), (4,)] if toy else [*minilm().values()]
    count = sum(map(math.prod, large))
    # Adam reads four arrays and writes three: the traffic of copying half of one seven times.
    source, copy = torch.empty((2, count // 2), device=place)
    peers = {"a copy of as many bytes": partial(in_turn, *[partial(copy.copy_, source)] * 7)}
    work = f"Adam, {count / 1e6:g}M float32 parameters, {device}"
    yield kernel_row(work, our_step(optim.Adam(), large, place, device), peers, round(1 / 0.85, 3))
    del source, copy, peers

    for name in ("Adam", *UNFUSED):
        mode, target = ("foreach", 0.4) if name in UNFUSED else ("fused", 1.0)
        ours = our_step(getattr(optim, name)(), shapes, place, device)
        theirs = {f"torch {mode}": torch_step(name, shapes, place, **{mode: True})}
        yield kernel_row(f"{name}, MiniLM-L6's shapes, {device}", ours, theirs, target)

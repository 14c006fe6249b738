"""Optimiser steps on chunked parameters, against torch on whole ones."""

from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

CHUNKS = {"w": ((2, 3), (1, 3)), "b": ((1, 2),), "scale": ()}


def wholes(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=[*map(sum, chunks)]) for name, chunks in CHUNKS.items()}


def chunked(hosts, chunks=None):
    return {name: da.from_array(x, chunks=chunks or CHUNKS[name]) for name, x in hosts.items()}


@dataclass(frozen=True)
class Untraceable(optim.Rule):
    def init(self, xp, x):
        return xp.zeros_like(x)

    def apply(self, xp, state, x, dx, t):
        velocity = 0.9 * xp.flip(xp.flip(state)) + dx
        return velocity, 0.1 * velocity


@pytest.mark.parametrize(
    ("rule", "clip", "kind"),
    [
        (optim.Momentum(lr=0.1), None, "kernel"),
        (optim.chain(optim.ClipGlobalNorm(0.5), optim.Momentum(lr=0.1)), "global", "kernel"),
        (optim.chain(optim.ClipNorm(0.5), optim.Momentum(lr=0.1)), "each", "kernel"),
        (optim.chain(optim.ClipGlobalNorm(0.5), Untraceable()), "global", "generic"),
    ],
    ids=["elementwise", "global norm", "own norm", "untraceable"],
)
def test_steps_stay_lazy_and_chunked(lazily, rule, clip, kind):
    params = chunked(wholes(0))
    state = lazily(optim.setup, rule, params)
    expected = {name: torch.tensor(x, requires_grad=True) for name, x in wholes(0).items()}
    oracle = torch.optim.SGD(expected.values(), lr=0.1, momentum=0.9)
    for step in (1, 2, 3):
        grads = chunked(wholes(step), chunks=step)
        assert pa.explain(optim.update, state, params, grads).kind == kind
        state, params = lazily(optim.update, state, params, grads, inplace=step == 2)
        for name, x in expected.items():
            x.grad = torch.tensor(wholes(step)[name])
            if clip == "each":
                torch.nn.utils.clip_grad_norm_(x, 0.5)
        if clip == "global":
            torch.nn.utils.clip_grad_norm_(expected.values(), 0.5)
        oracle.step()
    for name, chunks in CHUNKS.items():
        assert {x.chunks for x in pa.leaves([params[name], state.leaves[name]])} == {chunks}
    assert_close(params, expected, rtol=1e-5, check_dtype=True)


@pytest.mark.parametrize("rule", [optim.Momentum(lr=0.1), Untraceable()], ids=["fused", "eager"])
@pytest.mark.parametrize("allowed", [0, 3])
def test_the_graph_holds_as_many_steps_as_it_is_allowed(rule, allowed):
    params = chunked(wholes(0))
    state, sizes = optim.setup(rule, params), []
    with dask.config.set({"portarr.lazy-steps": allowed, "scheduler": "sync"}):
        for _ in range(8):
            grads = {name: x * params["scale"] for name, x in params.items()}
            state, params = optim.update(state, params, grads)
            sizes.append(len(params["w"].dask))
    cut = [size == params["w"].npartitions for size in sizes]
    assert cut == ([False] * allowed + [True]) * (8 // (allowed + 1))


def test_reductions_of_any_depth_span_the_chunks(lazily):
    def f(xp, x):
        centred = x - xp.max(x)
        return centred / xp.sum(centred * xp.min(x)), xp.sum(centred) + 1

    host = wholes(0)["w"]
    x = da.from_array(host, chunks=((0, 2, 3), (1, 3)))
    assert pa.explain(pa.fuse(f), x).kind == "kernel"
    assert_close(lazily(pa.fuse(f), x), f(np, host))


def test_a_fused_function_broadcasts_in_chunks(lazily):
    @pa.fuse
    def f(xp, a, b, c):
        return xp.maximum(a, b) * c, a > 0

    hosts = wholes(0)["w"], wholes(1)["w"][0], wholes(2)["scale"]
    arrays = [da.from_array(x, chunks=2) for x in hosts]
    result = lazily(f, *arrays)
    assert [y.chunks for y in result] == [arrays[0].chunks] * 2
    assert_close(result, (np.maximum(*hosts[:2]) * hosts[2], hosts[0] > 0), check_dtype=True)

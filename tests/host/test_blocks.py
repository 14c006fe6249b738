"""A block that a program repeats is lowered once, and one that is only nearly the same is not."""

import ml_dtypes
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance.checks import normal
from portarr_ext.host import blocks
from portarr_ext.host.runtime import script
from tests.host.test_programs import SIZES, STEPS, _like

DEPTH = 12


@pytest.fixture
def bodies(monkeypatch):
    """The block of each repeat, and the blocks that were lowered."""
    lowered, real = [], blocks._lowered

    def noting(outer, block, views):
        lowered.append(block)
        return real(outer, block, views)

    monkeypatch.setattr(blocks, "_lowered", noting)
    return lowered


def weights(width=24, depth=DEPTH, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [(rng.normal(size=(width, width)) / width**0.5).astype(dtype) for _ in range(depth)]


def random_layers(seed):
    """Each layer is a product and the same few random steps. Some values outlive their layer."""

    def f(ws, x, side):
        xp, kept, earlier = pa.namespace(x), [], x
        for w in ws:
            r, values = np.random.default_rng(seed), [earlier, side, x @ w]
            for _ in range(3):
                a, b = (values[-i] for i in r.integers(1, 4, 2))
                values.append(STEPS[r.integers(len(STEPS))](r, xp, a, b))
            kept.append(values[r.integers(2, 6)])
            earlier, x = x, xp.tanh(values[2] + _like(xp, values[-1] * 0.5, x.shape))
        return xp.sum(x * x), kept[seed % 2 :: 1 + seed % 2]

    return f


def check_random_layers(seed):
    r = np.random.default_rng(seed)
    x, side = (r.normal(size=r.choice(SIZES[1:8], 3)) for _ in range(2))
    f, args = random_layers(seed), (weights(x.shape[2], 5), x, side[::-1].T)
    before = pa.fmap(np.copy, args)
    assert_close(pa.compile(f)(*args), f(*args), rtol=1e-9, atol=1e-9)
    assert_close(args, before, rtol=0, atol=0)
    return f, args


@pytest.mark.parametrize("seeds", [range(8), range(8, 16)])
def test_random_layers_give_what_numpy_does(seeds, bodies):
    for seed in seeds:
        check_random_layers(seed)
    assert len(bodies) >= 3


@pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
def test_the_layers_of_a_gradient_are_lowered_once_each_way(device, bodies):
    def loss(ws, x, gelu, norm):
        for w in ws:
            x = x + gelu(norm(x) @ w) @ w.mT
        return (x * x).mean()

    ws, x = weights(), normal(37, 24).astype(float)
    tensors = [torch.tensor(w, requires_grad=True) for w in ws]
    theirs = torch.nn.functional.gelu, torch.nn.LayerNorm(24, elementwise_affine=False)
    value = loss(tensors, torch.tensor(x), *theirs)
    expected = value.detach(), list(torch.autograd.grad(value, tensors))
    f = pa.compile(pa.value_and_grad(lambda ws, x: loss(ws, x, pa.gelu, pa.layer_norm)))
    assert_close(f(*pa.to_device((ws, x), device)), expected, rtol=1e-8, atol=1e-10)
    assert len({*bodies}) == 2 and len(bodies) <= 4


def _layer(x, w, scale=0.5, fill=0.0, axis=0, dtype="float64", start=0, swap=False, shift=(1, 2)):
    xp = pa.namespace(x)
    y = xp.astype(xp.astype(xp.tanh(x @ w), getattr(xp, dtype)), xp.float64)
    y = xp.copysign(y, xp.where(y > 0.5, y, fill)) * scale - xp.max(y, axis=axis)
    y = y + x[start : start + 1, :] + xp.asarray(shift * 12, dtype=xp.float64) / 8
    return x - y if swap else y - x


@pytest.mark.parametrize(
    "change",
    [
        *({"scale": 0.25}, {"fill": -0.0}, {"axis": 1}, {"dtype": "float16"}),
        *({"start": 1}, {"swap": True}, {"shift": (1, 3)}),
    ],
    ids=str,
)
def test_a_layer_that_differs_in_one_thing_is_not_taken_for_the_others(change, bodies):
    def f(ws, x):
        for i, w in enumerate(ws):
            x = _layer(x, w, **change if i == 6 else {})
        return x

    args = weights(), normal(24, 24).astype(float)
    assert_close(pa.compile(f)(*args), f(*args), rtol=1e-7, atol=1e-7)
    assert bodies


def chain(ws, x):
    xp = pa.namespace(x)
    for w in ws:
        x = x + xp.tanh(x @ w) * 0.5
    return x


def test_layers_whose_weights_lie_differently_have_steps_of_their_own(bodies):
    ws, x = weights(), normal(30, 24).astype(float)
    ws[3], ws[5], ws[7], ws[9] = ws[3].T, ws[5][::-1], np.tile(ws[7], 2)[:, ::2], ws[8]
    assert_close(pa.compile(chain)(ws, x), chain(ws, x), rtol=1e-9)
    assert len(bodies) == 4


def test_layers_with_weights_that_are_constants():
    ws, x = weights(), normal(30, 24).astype(float)
    for own in ws, ws[:1] * DEPTH:
        assert_close(pa.compile(lambda x, own=own: chain(own, x))(x), chain(own, x), rtol=1e-9)


def test_layers_in_half_precision(bodies):
    args = weights(dtype=ml_dtypes.bfloat16), normal(30, 24).astype(ml_dtypes.bfloat16)
    expected = chain(*pa.to_device(args, "numpy", dtype="float64"))
    assert_close(pa.compile(chain)(*args), expected, rtol=0.1, atol=0.15)
    assert bodies


def cached(ws, caches, places, x, inplace):
    xp, new = pa.namespace(x), []
    for w, cache, at in zip(ws, caches, places, strict=True):
        x = xp.tanh(x @ w)
        new.append(pa.scatter(cache, at, x, inplace=inplace))
        x = x + xp.mean(new[-1][:8, :], axis=0)
    return x, new


def caches_and_places():
    caches = [np.full((4000, 24), float(i)) / 8 for i in range(DEPTH)]
    return caches, [np.array([i % 5, 7], np.int32) for i in range(DEPTH)]


@pytest.mark.parametrize("inplace", [False, True])
def test_each_layer_writes_its_own_cache_and_only_with_leave(inplace, bodies, monkeypatch):
    ws, x, (caches, places) = weights(), normal(2, 24).astype(float), caches_and_places()
    expected, sizes, real = cached(ws, caches, places, x, False), [], script._workspace
    monkeypatch.setattr(script, "_workspace", lambda n, spare: sizes.append(n) or real(n, spare))
    found = pa.compile(cached)(ws, caches, places, x, inplace)
    assert_close(found, expected, rtol=1e-9)
    assert_close(caches, expected[1] if inplace else caches_and_places()[0], rtol=1e-9)
    assert bodies and max(sizes) < caches[0].nbytes


def test_an_index_out_of_range_in_any_layer_raises(bodies):
    ws, x, f = weights(), normal(2, 24).astype(float), pa.compile(cached)
    for layer in range(DEPTH):
        caches, places = caches_and_places()
        places[layer][0] = 4000 + layer
        with pytest.raises(IndexError, match=str(4000 + layer)):
            f(ws, caches, places, x, False)
    assert bodies


def test_a_step_in_place_through_repeated_layers(bodies):
    def step(ws, state, x):
        grads = pa.value_and_grad(lambda ws: (chain(ws, x) ** 2).mean())(ws)[1]
        optim.update(state, ws, grads, inplace=True)

    ws, x, compiled = weights(), normal(30, 24).astype(float), pa.compile(step)
    tensors = [torch.tensor(w, requires_grad=True) for w in ws]
    state, theirs = optim.setup(optim.Adam(lr=0.01), ws), torch.optim.Adam(tensors, 0.01)
    for _ in range(3):
        compiled(ws, state, x)
        theirs.zero_grad()
        (chain(tensors, torch.tensor(x)) ** 2).mean().backward()
        theirs.step()
    assert_close(ws, [w.detach() for w in tensors], rtol=1e-6, atol=1e-8)
    assert bodies

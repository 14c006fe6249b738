"""The tiles, teams and graphs of compiled functions, against float64 on the CPU."""

import concurrent.futures

import cupy
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import portarr as pa
from portarr import optim
from portarr.plugin import embedding_grad
from portarr_conformance import assert_close
from portarr_ext.cuda import contract
from tests.cuda.conftest import GPUS

everywhere = pytest.mark.parametrize("target", ["numpy", *GPUS], indirect=True)
on_gpus = pytest.mark.parametrize("target", GPUS, indirect=True)


def normal(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [pa.to_device(rng.normal(size=shape), "numpy", dtype=dtype) for shape in shapes]


def as_one_run(f, target, *arrays):
    """The results of a function that must take no route of the library's."""
    with pa.record() as calls:
        found = pa.compile(f)(*pa.to_device(arrays, target))
    assert [call.reason for call in calls].count("a run of CUDA kernels") == 1, calls
    assert {call.kind for call in calls[1:]} == {"kernel"}, calls
    return found


def agrees(f, target, *arrays, tolerance=2e-5):
    expected = f(*pa.to_device(arrays, "torch:cpu", dtype="float64"))
    for found, right in zip(as_one_run(f, target, *arrays), expected, strict=True):
        assert_close(found, right, rtol=tolerance, atol=tolerance * float(right.abs().max()))


@everywhere
@pytest.mark.parametrize("tile", contract.TILES, ids=lambda tile: f"{tile.rows}x{tile.columns}")
def test_each_tile_reads_any_layout(target, monkeypatch, tile):
    def f(a, b, bias):
        xp = pa.namespace(a)
        kept = a.T @ b[:132]
        return xp.tanh(a @ b.T + bias), kept, kept * 2, a[1:, 1:] @ b[:51, 3:], b.T[:, ::2].T @ a.T

    monkeypatch.setattr(contract, "TILES", {tile: 1})
    agrees(f, target, *normal((132, 52), (136, 52), 136))


@everywhere
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_products_in_other_dtypes(target, dtype):
    def f(a, b):
        return a @ b.mT, pa.linear(a[0, :1], b[1]), a.mT[:, :20] @ b[:1, :40, 1:]

    tolerance = {"float64": 1e-13, "float16": 1e-3, "bfloat16": 8e-3}[dtype]
    agrees(f, target, *normal((3, 40, 68), (3, 44, 68), dtype=dtype), tolerance=tolerance)


@everywhere
def test_a_deep_product_is_cut_into_parts(target):
    assert contract.chosen(1, 12, 20, 3001, "float32")[1] > 1
    agrees(lambda a, b: [a.T @ b + 1], target, *normal((3001, 12), (3001, 20)))


@everywhere
def test_arrays_that_vector_loads_cannot_read(target):
    f, (flat, b) = pa.compile(lambda a, b: a @ b), normal(64 * 64 + 3, (64, 64))
    there, weights = pa.to_device((flat, b), target)
    for start in range(3):
        a, part = (x[start : start + 64 * 64].reshape(64, 64) for x in (flat, there))
        assert_close(f(part, weights), a.astype(float) @ b, atol=1e-4, rtol=1e-4)


@everywhere
@pytest.mark.parametrize(
    "options",
    [
        {"padding": 1},
        {"stride": 2, "padding": 2, "dilation": (2, 1), "groups": 2},
        {"padding": 1, "channels_last": True},
    ],
    ids=["plain", "strided", "channels last"],
)
def test_convolutions_and_pools_with_their_gradients(target, options):
    last, groups = options.get("channels_last", False), options.get("groups", 1)

    def loss(arrays):
        y = pa.max_pool(pa.conv(*arrays, **options), 2, stride=1, channels_last=last)
        return pa.namespace(y).sum(pa.avg_pool(y, 2, padding=1, channels_last=last) ** 2)

    x, w, bias = normal((3, 12, 11, 10), (20, 12 // groups, 3, 3), 20)
    given = [np.moveaxis(x, 1, -1).copy() if last else x, w, bias]
    value, found = as_one_run(pa.value_and_grad(loss), target, given)
    tensors = [torch.tensor(own, dtype=torch.float64, requires_grad=True) for own in (x, w, bias)]
    y = F.conv2d(*tensors, **{key: options[key] for key in options.keys() - {"channels_last"}})
    right = F.avg_pool2d(F.max_pool2d(y, 2, 1), 2, padding=1).square().sum()
    dx, *rest = torch.autograd.grad(right, tensors)
    expected = right.detach(), [dx.movedim(1, -1) if last else dx, *rest]
    assert_close((value, found), expected, rtol=1e-4, atol=0.1)


@everywhere
def test_attention_and_its_gradients(target):
    def f(*arrays):
        y, back = pa.vjp(lambda qkv: pa.attention(*qkv, causal=True), arrays[1:])
        return y, *back(arrays[0])

    agrees(f, target, *normal(*[(2, 4, 40, 16)] * 2, *[(2, 2, 40, 16)] * 2))


@everywhere
def test_teams_of_every_shape(target):
    def f(*arrays):
        xp = pa.namespace(arrays[0])
        return [y for x in arrays for y in (pa.softmax(x), x - xp.max(x, axis=0), xp.sum(x))]

    agrees(f, target, *normal((3, 17), (70, 33), (5, 700), (601, 2)))


@everywhere
def test_a_region_of_many_reductions_or_many_stores(target):
    def f(x):
        xp = pa.namespace(x)
        moments = [xp.mean((x + n) ** 2) for n in range(9)]
        return *moments, xp.stack([xp.tanh(x[0, :8])] * 2100)

    agrees(f, target, *normal((4, 1024), dtype="float64"))


@on_gpus
@pytest.mark.parametrize(
    "shape", [(5000, 131), (3, 300_001), (300_001, 3), (2048, 1024), (9, 9001)]
)
def test_large_regions(target, shape):
    def f(x):
        xp = pa.namespace(x)
        return pa.layer_norm(x), x * 2 + xp.mean(x, axis=0), xp.exp(x.T) - 1, xp.sum(x * x)

    agrees(f, target, *normal(shape), tolerance=1e-4)


@everywhere
def test_scatters_repeat_no_store(target):
    def f(x, values):
        xp = pa.namespace(x)
        index = xp.astype(xp.abs(values[0, :, 0]) * 4, xp.int32) % 6
        return [
            pa.scatter(x, index[:count], values[:, :count], axis=1, reduce=how)
            for how in ("set", "sum", "max")
            for count in (1, 40)
        ]

    x, values = normal((2, 7, 5), (2, 40, 5))
    found = pa.compile(f)(*pa.to_device((x, values), target))
    assert_close(found, f(torch.tensor(x), torch.tensor(values)), atol=1e-5)


@everywhere
def test_loops_are_written_out(target):
    def f(x, w, rows):
        xp = pa.namespace(x)

        def outer(carry, row):
            carry, sums = pa.scan(lambda c, r: (xp.tanh(c @ w) + r, xp.sum(c)), carry, row)
            return carry, sums * row[:, 0]

        return pa.scan(outer, x, rows, reverse=True)

    agrees(f, target, *normal((3, 5), (5, 5), (3, 2, 5)))


@everywhere
def test_a_graph_serves_new_arrays_and_a_step_writes_in_place(target, emulator):
    @pa.compile
    def descend(state, params, x):
        grads = pa.value_and_grad(lambda p: pa.namespace(x).sum(pa.linear(x, *p) ** 2))(params)[1]
        return optim.update(state, params, grads, inplace=True)

    *start, inputs = normal((6, 5), 6, (4, 3, 5))
    params = pa.to_device(start, target, copy=True)
    state, first = optim.setup(optim.Adam(lr=0.1), params), [*params]
    tensors = [torch.tensor(x, requires_grad=True) for x in start]
    theirs = torch.optim.Adam(tensors, lr=0.1)
    for x in inputs:
        state, params = descend(state, params, pa.to_device(x, target))
        theirs.zero_grad()
        F.linear(torch.tensor(x), *tensors).square().sum().backward()
        theirs.step()
    assert params[0] is first[0] and params[1] is first[1]
    assert_close(params, [x.detach() for x in tensors], atol=1e-5)
    assert emulator.graphs == (str(target) == "numpy")


def chain(x):
    for _ in range(4):
        x = pa.softmax(
            x.T
            * pa.namespace(x).asarray(np.linspace(1, 3, len(x), dtype=np.float32), device=x.device)
        )
    return x


@on_gpus
def test_threads_and_streams_share_a_function(target):
    f, arrays = pa.compile(chain), normal(*[(300, 200)] * 6)

    def work(n):
        own = [cupy.cuda.Stream(non_blocking=True), torch.cuda.Stream()]
        with (
            own[0] if n % 2 else cupy.cuda.Stream.null,
            torch.cuda.stream(own[1] if n % 2 else None),
        ):
            x = pa.to_device(arrays[n], target)
            return pa.to_device([f(x) for _ in range(100)], "numpy")

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for x, found in zip(arrays, pool.map(work, range(6)), strict=True):
            assert_close(found, [chain(x)] * 100)


@everywhere
def test_an_operation_that_has_no_route_stays_in_the_run(target):
    def gradient(table, dy):
        ids = pa.namespace(dy).asarray([2, 0, 2], dtype=pa.namespace(dy).int32, device=dy.device)
        return embedding_grad(dy, ids, table.shape[0]) + table, pa.layer_norm(dy)

    agrees(gradient, target, *normal((4, 5), (3, 5)))

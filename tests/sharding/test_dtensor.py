"""DTensors on two gloo processes. This file is also the program that each of them runs."""

import datetime
import json
import os
import socket
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import portarr as pa
from portarr import optim

CHECKS = {}
LAYOUTS = {
    "rows": ((4, 6), Shard(0)),
    "columns": ((4, 6), Shard(1)),
    "uneven": ((5, 3), Shard(0)),
    "one_rank_empty": ((1, 3), Shard(0)),
    "replicated": ((3,), Replicate()),
    "plain": ((2,), None),
}


def check(f):
    CHECKS[f.__name__] = f
    return f


def wholes(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, (shape, _) in LAYOUTS.items()}


def spread(mesh, tensors):
    return {
        name: x.clone()
        if (at := LAYOUTS[name][1]) is None
        else distribute_tensor(x.clone(), mesh, [at])
        for name, x in tensors.items()
    }


def layout(x):
    return (x.device_mesh, x.placements) if isinstance(x, DTensor) else None


def whole(tree):
    return pa.fmap(lambda x: x.full_tensor() if isinstance(x, DTensor) else x, tree)


def train(mesh, rule, grads=spread, inplace=False, update=optim.update):
    """Three steps, after each of which parameters and state are laid out as at first."""
    params = spread(mesh, wholes(0))
    layouts = {name: layout(x) for name, x in params.items()}
    state = optim.setup(rule, params)
    for step in (1, 2, 3, None):
        for name, x in params.items():
            kept = [a for a in pa.leaves(state.leaves[name]) if a.shape == x.shape]
            assert kept and all(layout(a) == layouts[name] for a in (x, *kept)), (name, step)
        if step:
            state, params = update(state, params, grads(mesh, wholes(step)), inplace=inplace)
    return whole(params)


def by_torch(clip=None):
    params = {name: x.requires_grad_() for name, x in wholes(0).items()}
    # With momentum the step is proportional to the gradient; Adam would hide a wrong norm.
    optimiser = torch.optim.SGD(params.values(), lr=0.1, momentum=0.9)
    for step in (1, 2, 3):
        for x, dx in zip(params.values(), wholes(step).values(), strict=True):
            x.grad = dx
        if clip:
            torch.nn.utils.clip_grad_norm_(params.values(), clip)
        optimiser.step()
    return params


def unsharded(rule):
    params = wholes(0)
    state = optim.setup(rule, params)
    for step in (1, 2, 3):
        state, params = optim.update(state, params, wholes(step))
    return params


def momentum():
    return optim.Momentum(lr=0.1, momentum=0.9)


@check
def steps_keep_placements_and_run_a_kernel_on_each_shard(mesh):
    for inplace in (False, True):
        with pa.record() as calls:
            torch.testing.assert_close(train(mesh, momentum(), inplace=inplace), by_torch())
        assert {call.kind for call in calls} == {"kernel"}, calls


@check
def compiled_steps_keep_placements(mesh):
    for inplace in (False, True):
        update = pa.compile(optim.update)
        torch.testing.assert_close(
            train(mesh, momentum(), inplace=inplace, update=update), by_torch()
        )


@check
def compiled_gradients_keep_placements(mesh):
    slope = pa.compile(pa.value_and_grad(lambda x: pa.namespace(x).sum(pa.relu(x) * x)))
    for name, x in spread(mesh, wholes(0)).items():
        value, grad = slope(x)
        # For a single row, torch's own gradient is replicated too.
        assert layout(grad) == layout(x) or name == "one_rank_empty", name
        positive = wholes(0)[name].relu()
        torch.testing.assert_close(whole([value, grad]), [positive.square().sum(), 2 * positive])


@check
def inputs_change_only_in_place(mesh):
    params, grads = spread(mesh, wholes(0)), spread(mesh, wholes(1))
    state = optim.setup(momentum(), params)
    _, expected = optim.update(state, params, grads)
    torch.testing.assert_close(whole(params), wholes(0))
    version = params["rows"]._version
    _, new = optim.update(state, params, grads, inplace=True)
    assert new["rows"] is params["rows"] and params["rows"]._version > version
    torch.testing.assert_close(whole(params), whole(expected))


@check
def the_global_norm_spans_the_shards(mesh):
    rule = optim.chain(optim.ClipGlobalNorm(0.5), momentum())
    torch.testing.assert_close(train(mesh, rule), by_torch(clip=0.5))


def partial_sums(mesh, tensors):
    share = [1.5, -0.5][dist.get_rank()]
    return {
        name: x if name == "plain" else DTensor.from_local(share * x, mesh, [Partial()])
        for name, x in tensors.items()
    }


@check
def gradients_that_are_partial_sums_are_reduced_first(mesh):
    rule = optim.chain(optim.ClipGlobalNorm(0.5), momentum())
    torch.testing.assert_close(train(mesh, rule, partial_sums), by_torch(clip=0.5))


@check
def a_rule_s_own_reductions_span_the_shards(mesh):
    rule = optim.LAMB(lr=0.1)
    torch.testing.assert_close(train(mesh, rule), unsharded(rule))


@check
def a_rule_that_cannot_be_traced_keeps_placements_too(mesh):
    @dataclass(frozen=True)
    class Eager(optim.Rule):
        def init(self, xp, x):
            return xp.zeros_like(x)

        def apply(self, xp, state, x, dx, t):
            velocity = state.mul(0.9) + dx
            return velocity, 0.1 * velocity

    rule = optim.chain(optim.ClipGlobalNorm(0.5), Eager())
    for inplace in (False, True):
        torch.testing.assert_close(train(mesh, rule, partial_sums, inplace), by_torch(clip=0.5))


@check
def a_plain_gradient_for_a_dtensor_is_refused(mesh):
    params = spread(mesh, wholes(0))
    with pytest.raises(pa.DeviceError, match="DTensor"):
        optim.update(optim.setup(momentum(), params), params, wholes(1), inplace=True)
    torch.testing.assert_close(whole(params), wholes(0))


@check
def the_manual_s_example_trains_a_fully_sharded_module(mesh):
    torch.manual_seed(0)
    model, twin, x = torch.nn.Linear(3, 5), torch.nn.Linear(3, 5), torch.randn(4, 3)
    twin.load_state_dict(model.state_dict())
    manual = (Path(__file__).parents[2] / "docs/scale-out.md").read_text()
    example = manual.partition("```py\n")[2].partition("```")[0]
    exec(example, {"pa": pa, "optim": optim, "model": model, "mesh": mesh, "batches": [x, x]})
    optimiser = torch.optim.AdamW(twin.parameters())
    for _ in range(2):
        twin.zero_grad()
        twin(x).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimiser.step()
    torch.testing.assert_close(model.weight.full_tensor(), twin.weight)


@check
def similar_and_casts_keep_placements(mesh):
    for name, x in spread(mesh, wholes(0)).items():
        filled = pa.similar(x, fill=2)
        for y in (filled, pa.similar(x, dtype="int32"), pa.to_device(x, "torch", dtype="float64")):
            assert layout(y) == layout(x), name
        torch.testing.assert_close(whole(filled), torch.full(x.shape, 2.0))
        taller = pa.similar(x, (2, *x.shape), fill=1)
        torch.testing.assert_close(whole(taller * x), whole(x).expand(2, *x.shape))


WINDOWS = {
    "max_pool": lambda x, m: pa.max_pool(x, 3, padding=1),
    "avg_pool": lambda x, m: pa.avg_pool(x, 2, stride=1, padding="same", count_include_pad=False),
    "avg_pool_grad": lambda x, m: pa.avg_pool_grad(x, x.detach(), 3, stride=1, padding=1),
    "adaptive_max_pool": lambda x, m: pa.adaptive_max_pool(x, 4),
    "conv": lambda x, m: pa.conv(x, m.reshape(2, 2, 3, 3), m[0, :2], padding=1),
    "conv_grad": lambda x, m: pa.conv_grad(x, x, m.reshape(2, 2, 3, 3), padding=1)[0],
    "attention": lambda x, m: pa.attention(x, x, x, mask=m, causal=True),
}
DENSE = {
    "matmul": pa.matmul,
    "linear": pa.linear,
    "batched_matmul": lambda x, m: pa.batched_matmul(x, x),
    "gelu": lambda x, m: pa.gelu(x),
    "softmax": lambda x, m: pa.softmax(x),
    "layer_norm": lambda x, m: pa.layer_norm(x, m[0]),
    "fuse": lambda x, m: pa.fuse(lambda xp, a, b: xp.tanh(a) * b)(x, m[0, 0]),
}


def agree(mesh, calls, axis, batch=3):
    """Results and gradients equal those of whole tensors. Gives each result's placements."""
    torch.manual_seed(0)
    plain = [torch.randn(shape, dtype=torch.float64) for shape in [(batch, 2, 6, 6), (6, 6)]]
    parts = [
        distribute_tensor(x, mesh, [at])
        for x, at in zip(plain, [Shard(axis), Replicate()], strict=True)
    ]
    found = {}
    for name, f in calls.items():
        results = []
        for arrays in (plain, parts):
            inputs = [x.detach().requires_grad_() for x in arrays]
            y = f(*inputs)
            whole(y).square().sum().backward()
            results.append(whole([y, *(x.grad for x in inputs)]))
        torch.testing.assert_close(*results, msg=lambda text, name=name: f"{name}: {text}")
        found[name] = y.placements[0]
    return found


@check
def operations_keep_a_sharded_batch(mesh):
    found = agree(mesh, WINDOWS, 0) | agree(mesh, DENSE, 0, batch=4)
    assert set(found.values()) == {Shard(0)}, found
    agree(
        mesh,
        {"dw": lambda x, m: pa.conv_grad(x, x, m.detach().reshape(2, 2, 3, 3), padding=1)[1]},
        0,
    )


@check
def pools_keep_sharded_channels_and_attention_its_heads(mesh):
    found = agree(mesh, WINDOWS, 1)
    assert [name for name in found if found[name] != Shard(1)] == ["conv", "conv_grad"]


@check
def windows_that_cross_ranks_are_gathered(mesh):
    assert set(agree(mesh, WINDOWS, 3).values()) == {Replicate()}


@check
def dropout_does_not_depend_on_the_placement(mesh):
    key, plain = pa.random.key(5, "torch:cpu"), wholes(0)
    for name, x in spread(mesh, plain).items():
        expected = pa.dropout(plain[name], 0.4, key)
        y = pa.dropout(x, 0.4, key)
        assert layout(y) == layout(x) and torch.equal(whole(y), expected), name
        pa.dropout(x.requires_grad_(), 0.4, key).sum().backward()
        torch.testing.assert_close(whole(x.grad), (expected != 0) / 0.6)


@check
def leaving_torch_is_refused_with_a_remedy(mesh):
    with pytest.raises(pa.DeviceError, match="full_tensor"):
        pa.to_device(spread(mesh, wholes(0)), "numpy")


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    mesh, faults = dist.init_device_mesh("cpu", (2,)), {}
    for name, f in CHECKS.items():
        try:
            faults[name] = f(mesh)
        except (Exception, pytest.fail.Exception):
            faults[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(faults))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, rank, folder], env=env) for rank in "01"]
    try:
        assert [process.wait(timeout=600) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(faults, name):
    for found in faults:
        if found[name]:
            pytest.fail(found[name], pytrace=False)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
    os._exit(0)  # a rank may abort as Python finalises, while gloo's threads are still alive

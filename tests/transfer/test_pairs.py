"""Moves between each pair of backends, and what only some backends can get wrong."""

import itertools
import tracemalloc

import array_api_strict
import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr.plugin import dtype_of, host_dtype

DEVICES = [
    "numpy",
    "torch:cpu",
    "mlx",
    "jax:cpu:0",
    "jax:cpu:1",
    "array_api_strict:device1",
    "dask",
]


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(DEVICES, 2)))
def test_every_shared_dtype_crosses_bit_for_bit(source, target):
    rng = np.random.default_rng(0)
    for name in sorted(pa.Device(source).dtypes & pa.Device(target).dtypes):
        dtype = host_dtype(name)
        host = rng.integers(0, 2 if name == "bool" else 256, (3, 8 * dtype.itemsize), np.uint8)
        moved = pa.to_device(pa.to_device(host.view(dtype), source), target)
        assert (pa.device_of(moved), dtype_of(moved)) == (target, name)
        assert pa.to_device(moved, "numpy").tobytes() == host.tobytes()


def test_bfloat16_through_all_four():
    x = start = torch.tensor([1.5, 1e30], dtype=torch.bfloat16)
    for device in ("numpy", "jax", "mlx", "torch"):
        x = pa.to_device(x, device)
        assert dtype_of(x) == "bfloat16"
    assert x.dtype == torch.bfloat16
    assert torch.equal(x, start)


@pytest.mark.parametrize("target", DEVICES)
def test_lazy_and_strided_views(target):
    z = torch.tensor([1 + 2j, 3 - 4j])
    tree = [z.conj(), z.clone().conj().imag, torch.ones(1).expand(3), mx.arange(6).reshape(2, 3).T]
    tree += [mx.arange(3)[::-1], torch.ones(2, requires_grad=True) * 2]
    expected = [x.tolist() for x in tree]
    assert [x.tolist() for x in pa.to_device(pa.to_device(tree, target), "numpy")] == expected


@pytest.mark.parametrize("source", ["numpy", "torch", "mlx"])
@pytest.mark.parametrize("target", DEVICES)
def test_writing_to_either_side_does_not_reach_the_other(source, target):
    x = pa.to_device(np.zeros(4096, np.float32), source)
    moved = pa.to_device(x, target, copy=True if source in target else None)
    x[:] = 1
    assert not pa.to_device(moved, "numpy").any()
    back = pa.to_device(moved, source, copy=True)
    back[:] = 2
    assert not pa.to_device(moved, "numpy").any()


def test_copy_false_shares_or_raises():
    host = np.zeros((2, 3), np.float32)
    tensor = pa.to_device(host.T, "torch", copy=False)
    host[0, 1] = 5
    assert tensor[1, 0] == 5
    assert np.shares_memory(pa.to_device(tensor, "numpy", copy=False), host)
    for x, device, dtype in [
        (host, "mlx", None),
        (host[::-1], "torch", None),
        (host.astype(">f4"), "torch", None),
        (host, "numpy", "float16"),
        (jnp.ones(2), "torch", None),
        (jnp.ones(2), "jax:cpu:1", None),
        (torch.ones(2, dtype=torch.complex64).conj(), "numpy", None),
    ]:
        with pytest.raises(pa.DeviceError, match=r"'x'.*copy=False"):
            pa.to_device({"x": x}, device, dtype=dtype, copy=False)


@pytest.mark.parametrize("target", ["torch", "jax"])
def test_a_move_with_a_cast_and_a_reversal_copies_once(target):
    x = np.ones(1 << 20)[::-1]
    pa.to_device(x[:1], target, dtype="float32")
    tracemalloc.start()
    moved = pa.to_device(x, target, dtype="float32")
    kept, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert moved.nbytes <= kept <= peak < 1.1 * moved.nbytes  # NumPy's one buffer is the result


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cast_into_mlx_needs_no_host_buffer(dtype):
    x = np.arange(1 << 20, dtype=float)[::-1] % 7
    pa.to_device(x[:1], "mlx", dtype=dtype)
    tracemalloc.start()
    moved = pa.to_device(x, "mlx", dtype=dtype)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < moved.nbytes / 10
    assert np.array_equal(moved.astype(mx.float64), x)


def test_integers_narrow_only_when_they_fit():
    assert pa.to_device(np.array([-(2**31), 5]), "jax").tolist() == [-(2**31), 5]
    tree = {"w": np.ones(1, np.float32), "ids": np.array([2**32 + 5])}
    for device in ("jax", "array_api_strict:no_x64"):
        with pytest.raises(pa.DeviceError, match="'ids' holds 4294967301"):
            pa.to_device(tree, device)
    assert all(type(x) is np.ndarray for x in tree.values())
    with jax.enable_x64():
        assert pa.to_device(tree, "jax")["ids"].tolist() == [2**32 + 5]


def test_moves_within_a_backend_are_differentiable():
    def loss(x, device):
        return (pa.to_device(x, device, dtype="float16") * 3).sum()

    x = torch.ones(2, requires_grad=True)
    loss(x, "torch").backward()
    assert x.grad.tolist() == [3, 3]
    assert jax.grad(loss)(jnp.ones(2), "jax:cpu:1").tolist() == [3, 3]
    assert jax.jit(jax.grad(lambda x: loss(x, "jax")))(jnp.ones(2)).tolist() == [3, 3]
    assert mx.grad(lambda x: loss(x, "mlx"))(mx.ones(2)).tolist() == [3, 3]


def test_a_traced_array_cannot_leave_its_backend():
    with pytest.raises(pa.DeviceError, match=r"'x' is being traced"):
        jax.jit(lambda x: pa.to_device({"x": x}, "numpy"))(jnp.ones(2))


def test_meta_has_no_values_to_give(tmp_path):
    meta = pa.to_device({"w": np.ones(2)}, "torch:meta")
    assert meta["w"].is_meta
    for device in ("torch:cpu", "numpy"):
        with pytest.raises(pa.DeviceError, match=r"'w'.*no values"):
            pa.to_device(meta, device)
    with pytest.raises(pa.CheckpointError, match="'w' has no values"):
        pa.save(tmp_path / "file", meta)


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_separating_overlapping_views_warns(make):
    w = make((4, 4))
    with pytest.warns(pa.OverlapWarning, match="'w' and 'transposed'"):
        pa.to_device({"w": w, "transposed": w.T}, "mlx")
    assert len(pa.to_device([w[:, :2], w[:, 2:]], "mlx")) == 2  # interleaved, but disjoint
    assert pa.to_device([w, w.T], pa.device_of(w))[0] is w


def test_dtype_is_any_backends():
    for dtype in ("float16", np.float16, torch.float16, mx.float16, jnp.float16, np.dtype("f2")):
        assert pa.to_device(np.ones(1), "torch", dtype=dtype).dtype == torch.float16
    assert pa.to_device(np.ones(1), "numpy", dtype=array_api_strict.float32).dtype == np.float32
    for dtype in ("int32", "float33", 3):
        with pytest.raises(pa.ArgumentTypeError, match="dtype="):
            pa.to_device(np.ones(1), "numpy", dtype=dtype)
    with pytest.raises(pa.DeviceError, match=r"needs float16.*dtype='float32'"):
        pa.to_device(np.ones(1, np.float16), "array_api_strict")


def test_adapt_needs_one_device_and_one_precision():
    with pytest.raises(pa.DeviceError, match="'a' is on numpy and 'b' is on torch:cpu"):
        pa.adapt(np.ones(1), {"a": np.ones(1), "b": torch.ones(1)})
    with pytest.raises(pa.ArgumentError, match="'a' is float64 and 'b' is float16"):
        pa.adapt(np.ones(1), {"a": np.ones(1), "b": np.ones(1, np.float16)})
    assert pa.adapt(np.ones(1), torch.arange(2)).dtype == torch.float64
    with pytest.raises(pa.DeviceError, match="no array"):
        pa.adapt(np.ones(1), {})


def test_similar_under_jit_and_on_a_second_device():
    x = pa.to_device(np.ones(2, np.float32), "jax:cpu:1")
    assert pa.device_of(pa.similar(x, (3,))) == "jax:cpu:1"
    assert pa.device_of(jax.jit(lambda x: x + pa.similar(x, fill=1))(x)) == "jax:cpu:1"


@pytest.mark.parametrize("dtype", [np.float32, np.bool_, np.complex64])
def test_asarray_of_stand_ins_casts_another_backends_integers(dtype):
    def scaled(x):
        return x * pa.namespace(x).asarray(torch.tensor([0, 300]), dtype=dtype)

    assert pa.vjp(scaled, np.ones(2, np.float32))[0].tolist() == [0, dtype(300)]

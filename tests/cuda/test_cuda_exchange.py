"""Moves between libraries by DLPack: on the CPU between torch and JAX, and on a GPU."""

import itertools

import numpy as np
import pytest
import torch

import portarr as pa
from portarr.plugin import backend_of, dtype_of, host_dtype
from portarr_conformance import assert_close
from portarr_ext import jax as jax_extension
from portarr_ext import torch as torch_extension
from portarr_ext.cuda import exchange

TORCH, JAX = torch_extension.backend, jax_extension.backend
PAIRS = list(itertools.permutations(["cupy:0", "torch:cuda:0", "jax:gpu:0"], 2))


def to_jax(x, share=False, place="cpu:0", dtype=None):
    return exchange.carry(x, TORCH, JAX, place, dtype or dtype_of(x), share, packed=True)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[1:, ::2],
        lambda x: x.ravel()[1:],
        lambda x: x[0, 1],
        lambda x: x[:1].expand(5, 4),
        lambda x: x.bfloat16(),
        lambda x: x > 3,
        lambda x: x.requires_grad_(),
        lambda x: (x * 1j).conj(),
        lambda x: (x * 1j).conj().imag,
    ],
)
def test_any_tensor_crosses_and_shares_nothing(view):
    x = view(torch.arange(12.0).reshape(3, 4))
    expected = pa.to_device(x, "numpy")
    moved = to_jax(x)
    x.detach()[(0,) * x.ndim] = 1 if x.dtype == torch.bool else 99
    assert_close(moved, expected, check_dtype=True)
    back = exchange.carry(moved, JAX, TORCH, "cpu", dtype_of(x), False)
    assert_close(back, expected, check_dtype=True)
    assert back.data_ptr() != moved.unsafe_buffer_pointer()


def test_a_move_casts_and_reaches_its_place():
    moved = to_jax(torch.ones(2, dtype=torch.float64), place="cpu:1", dtype="float16")
    assert (pa.device_of(moved), dtype_of(moved)) == ("jax:cpu:1", "float16")


def test_sharing_is_real_or_refused():
    x = torch.arange(32.0)
    assert to_jax(x, share=True).unsafe_buffer_pointer() == x.data_ptr()
    assert to_jax(x[::2], share=True) is None
    assert to_jax(x, share=True, place="cpu:1") is None


def test_only_cuda_memory_takes_this_way():
    for device in ("numpy", "torch:cpu", "torch:meta", "jax:cpu:0", "jax:cpu:0,1"):
        x = pa.to_device(np.ones(2, np.float32), device)
        assert not exchange.on_cuda(x, backend_of(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), PAIRS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex64"])
def test_gpu_moves_stay_on_the_device(first, second, dtype, monkeypatch):
    host = np.arange(24).reshape(4, 6).astype(host_dtype(dtype))
    x = pa.to_device(host, first)
    views = [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[1, 1, ...]]
    if not first.startswith("torch"):
        views.append(lambda x: x[::-1])
    with monkeypatch.context() as patch:
        patch.setattr(backend_of(x), "to_host", None)
        moved = [pa.to_device(view(x), second) for view in views]
        shared = pa.to_device(x, second, copy=False)
    assert pa.device_of((moved, shared)) == second
    assert_close((moved, shared), ([view(host) for view in views], host), check_dtype=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_gpu_moves_are_ordered_across_streams(first, second):
    import cupy

    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        x = pa.to_device(np.zeros(2**26, np.float32), first)
        for _ in range(200):  # still running when the move begins
            x += 1
        moved = pa.to_device(x, second)
        x *= 0
        assert (float(moved.min()), float(moved.max())) == (200, 200)

"""What Apple's devices do otherwise, as far as a CPU can show it."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.plugin import constant, host_dtype
from portarr_conformance import assert_close


@pytest.fixture
def buffer_objects(monkeypatch):
    """As on MPS, `data_ptr` is an offset from a small object that stands for the memory."""
    real, objects = torch.Tensor.data_ptr, {}

    def data_ptr(x):
        offset = x.storage_offset() * x.itemsize
        return objects.setdefault(real(x) - offset, 4096 + 16 * len(objects)) + offset

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


def test_separate_buffers_never_overlap(buffer_objects):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
    assert len(pa.leaves(optim.setup(optim.Momentum(), model))) == 4


def test_an_offset_that_reaches_another_buffers_object_is_no_tie(buffer_objects):
    a, b = torch.zeros(8)[4:], torch.ones(4)
    assert a.data_ptr() == b.data_ptr()
    assert [x.tolist() for x in pa.leaves([a, b])] == [[0] * 4, [1] * 4]
    w = torch.zeros(4)
    new = optim.update(optim.setup(optim.SGD(1.0), [w, w]), [w, w], [a, b])[1]
    assert new[0].tolist() == [-1] * 4


def test_views_of_one_buffer_are_still_compared(buffer_objects):
    w = torch.zeros(4, 4)
    assert len(pa.leaves([w[1:], w[1:]])) == 1
    optim.setup(optim.SGD(), [w[:2, ::2], w[:2, 1::2], w[2:]])
    with pytest.raises(pa.TieError):
        optim.setup(optim.SGD(), [w[:3], w[2:]])


def test_meta_views_have_no_memory():
    a, b = (torch.empty(4, device="meta")[1:] for _ in range(2))
    assert len(pa.leaves([a, b])) == 2


@pytest.mark.parametrize("padding", ["same", [(0, 3)], [(2, 0)], [(1, 2)]])
def test_metal_is_given_the_same_padding_at_both_ends(monkeypatch, padding):
    real = mx.conv_general

    def leading_only(x, w, stride, padding, *rest, **options):
        return real(
            x, w, stride, padding[0] if type(padding) is tuple else padding, *rest, **options
        )

    monkeypatch.setattr(mx, "conv_general", leading_only)
    x, w = np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.ones((3, 1, 2), np.float32)
    with pa.strict():
        y = pa.conv(mx.array(x), mx.array(w), padding=padding, groups=3)
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1) if padding == "same" else padding[0]])
    assert_close(y, padded[..., 1:] + padded[..., :-1])


def test_an_old_metal_is_given_no_groups_with_a_stride(monkeypatch):
    x, w = mx.ones((1, 2, 4, 4)), mx.ones((2, 1, 2, 2))
    monkeypatch.setattr("portarr_ext.mlx.routes.conv.on_gpu", lambda: True)
    for version, stride, kind in [
        ("0.31.2", 2, "generic"),
        ("0.31.2", 1, "native"),
        ("0.32.0", 2, "native"),
    ]:
        monkeypatch.setattr(mx, "__version__", version)
        assert pa.explain(pa.conv, x, w, stride=stride, groups=2).kind == kind


def test_a_move_to_mlx_can_be_used_in_another_thread(tmp_path):
    def moves():
        hosts = [np.ones((2, 2), host_dtype(name)) for name in sorted(pa.Device("mlx").dtypes)]
        moved = pa.to_device(
            [*hosts, *(x.copy().T for x in hosts), torch.ones(2).bfloat16()], "mlx"
        )
        pa.save(tmp_path / "run", hosts[:1])
        again = [
            pa.to_device(moved, "mlx", **how) for how in ({"dtype": "bfloat16"}, {"copy": True})
        ]
        return moved, again, pa.load(tmp_path / "run", device="mlx")

    with ThreadPoolExecutor(1) as loader:
        arrays = pa.leaves(loader.submit(moves).result())
    assert all(mx.all(x == 1) for x in arrays)


def test_a_move_within_mlx_can_be_traced():
    def halved(x):
        return pa.to_device(x, "mlx", dtype="bfloat16").sum() * constant(0.5, x, "bfloat16")

    x = mx.ones((2, 2))
    found = mx.compile(halved)(x), mx.vmap(halved)(x), mx.grad(halved)(x)
    assert_close(found, (np.array(2), np.ones(2), np.full((2, 2), 0.5)))

"""What Apple's devices do otherwise, as far as a CPU can show it."""

import pytest
import torch

import portarr as pa
from portarr import optim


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

"""Host kernels write through raw addresses. These are the ways in which that could go wrong."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_ext.host.runtime import frames
from portarr_ext.numpy import private

RULE = optim.Momentum(lr=0.5)


def step(x, dx, **options):
    with pa.strict():
        return optim.update(optim.setup(RULE, x), x, dx, **options)[1]


def grid():
    return np.arange(24, dtype=np.float32).reshape(4, 6)


def read_only(x):
    x.flags.writeable = False
    return x


def misaligned(x):
    return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)


# Each makes a 2 by 3 array, and says whether it can be written in place.
LAYOUTS = {
    "strided": (lambda: grid()[::2, ::2], True),
    "reversed": (lambda: grid()[1::-1, 2::-1], True),
    "transposed": (lambda: grid()[:3, :2].copy().T, True),
    "big-endian": (lambda: grid()[:2, :3].astype(">f4"), True),
    "misaligned": (lambda: misaligned(grid()[:2, :3]), True),
    "read-only": (lambda: read_only(grid()[:2, :3].copy()), False),
    "broadcast": (lambda: np.broadcast_to(grid()[0, :3], (2, 3)), False),
    "torch strided": (lambda: torch.tensor(grid())[::2, 1::2], True),
    "torch transposed": (lambda: torch.tensor(grid()[:3, :2]).T, True),
    "torch expanded": (lambda: torch.arange(3.0).expand(2, 3), False),
    "torch negated": (lambda: torch._neg_view(torch.tensor(grid()[:2, :3])), True),
}


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_tidy_result(layout, inplace):
    make, writable = LAYOUTS[layout]
    x, dx, tidy = make(), make(), pa.to_device(make(), "numpy", copy=True)
    result = step(x, dx, inplace=inplace)
    assert (result is x) == (inplace and writable)
    assert_close([result, dx], [tidy / 2, tidy])
    assert_close(x, tidy / 2 if result is x else tidy)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 65_535, 65_537, 600_001])
def test_nothing_is_written_outside_the_array(size):
    memory = np.ones(size + 64, np.float32)
    step(memory[32:-32], np.full(size, 2, np.float32), inplace=True)
    assert np.array_equal(memory, np.pad(np.zeros(size), 32, constant_values=1))


def test_a_gradient_may_overlap_its_parameter():
    for shift in (-1, 0, 1):
        memory = np.arange(100, dtype=np.float32)
        x, dx = memory[1:99], memory[1 + shift : 99 + shift]
        expected = x - dx / 2
        assert step(x, dx, inplace=True) is x
        assert_close(x, expected)


def test_one_array_may_stand_twice_in_the_state():
    x, zeros = np.ones(3, np.float32), np.zeros(3, np.float32)
    state = pa.fmap(lambda _: zeros, optim.setup(optim.Adam(), x))
    state, x = optim.update(state, x, np.ones(3, np.float32), inplace=True)
    assert_close(pa.leaves(state), [[0.1] * 3, [0.001] * 3])


def test_torch_notices_that_a_saved_tensor_was_stepped():
    w = torch.ones(3, requires_grad=True)
    loss = (w * w).sum()
    step(w, torch.ones(3), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_may_be_swapped_between_steps():
    x, dx = torch.zeros(2, 2), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    state = optim.setup(optim.SGD(1.0), x)
    for new in (torch.ones(2, 2), torch.ones(2, 2).T, torch.ones(2, 2).double(), torch.ones(2, 2)):
        old, x.data = x.data, new
        before = old.clone()
        state, _ = optim.update(state, x, dx, inplace=True)
        assert_close([x, old], [1 - dx, before])
    x.data = torch.ones(1)
    with pytest.raises(pa.ArgumentError, match="at setup"):
        optim.update(state, x, dx, inplace=True)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
def test_a_step_in_place_allocates_nothing_large(axes):
    x, dx = (own.transpose(axes) for own in np.ones((2, 64, 128, 128), np.float32))
    state = optim.update(optim.setup(optim.Adam(), x), x, dx, inplace=True)[0]
    tracemalloc.start()
    optim.update(state, x, dx, inplace=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 50


def test_new_scalars_never_compile_again():
    x = np.ones(3, np.float32)
    rule = optim.chain(optim.ClipValue(1), optim.RAdam(optim.Warmup(optim.Linear(0.1, 3), 3)))
    state, x = optim.update(optim.setup(rule, x), x, x)
    compiled = frames._kernel.cache_info().misses
    for n in range(1, 10):
        state, x = optim.update(optim.adjust(state, limit=n, eps=n), x, x + 1, inplace=n > 5)
    assert frames._kernel.cache_info().misses == compiled


def test_python_threads_step_side_by_side():
    def run(n):
        x, dx = np.zeros(600_000, np.float32), np.full(600_000, n, np.float32)
        state = optim.setup(optim.SGD(1.0), x)
        for _ in range(10):
            state, x = optim.update(state, x, dx, inplace=True)
        return x.min(), x.max()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(8))) == [(-10 * n, -10 * n) for n in range(8)]


def test_addresses_are_read_from_numpys_structs_only_where_they_are(monkeypatch):
    arrays = [grid(), grid()[1:], *(make() for make, _ in list(LAYOUTS.values())[:7])]
    packed = [x.ctypes.data for x in arrays[:2]] + [0] * 5 + [arrays[7].ctypes.data, 0]
    right = private.OFFSETS
    moved = [right._replace(**{field: at - 8}) for field, at in right._asdict().items()]
    for offsets in (right, *moved):
        monkeypatch.setattr(private, "OFFSETS", offsets)
        assert (private._reader(offsets) is not None) == (offsets == right)
        assert private.addresses(arrays).tolist() == packed

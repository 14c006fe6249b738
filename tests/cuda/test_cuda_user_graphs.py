"""Programs inside a CUDA graph that the user captures: they replay rightly, or raise at once."""

import contextlib
import copy
import gc
import weakref

import cupy
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_ext import numpy as numpy_extension
from portarr_ext.cuda import user_graphs
from portarr_ext.cupy.arrays import CupyBackend
from tests.cuda.conftest import GPUS
from tests.cuda.emulator import Emulator
from tests.cuda.test_cuda_launches import chain, normal

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
everywhere = pytest.mark.parametrize("target", ["numpy", "torch:cpu", *GPUS], indirect=True)


@contextlib.contextmanager
def emulated_graph(emulator):
    """Launches are noted with their arguments and not run, until the replay."""
    launches, start = [], Emulator.start

    def note(driver, *args):
        launches.append((driver, *copy.deepcopy(args[:-1]), None))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Emulator, "start", note)
        emulator.captured_streams.add(1)
        try:
            yield lambda: [start(*launch) for launch in launches]
        finally:
            emulator.captured_streams.clear()


@contextlib.contextmanager
def torch_graph():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        yield graph.replay


@contextlib.contextmanager
def cupy_graph():
    graphs = []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            yield lambda: graphs[0].launch()
        finally:
            graphs.append(stream.end_capture())


@pytest.fixture
def capture(target, emulator, monkeypatch):
    """A context that captures a graph on the target's stream, and gives what replays it."""
    pool = cupy.cuda.MemoryPool()
    if str(target) in ("cupy:0", "torch:cuda:0"):
        monkeypatch.undo()
        graph = cupy_graph if str(target) == "cupy:0" else torch_graph
    else:
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        for name in ("recorder", "records_real_arrays"):
            monkeypatch.setattr(type(numpy_extension.backend), name, getattr(CupyBackend, name))

        def graph():
            return emulated_graph(emulator)

    @contextlib.contextmanager
    def capturing(allocator=pool.malloc):
        with cupy.cuda.using_allocator(allocator), graph() as replay:
            yield replay

    return capturing


@everywhere
def test_a_compiled_function_is_replayed_on_new_values(target, capture):
    f, (first, second) = pa.compile(chain), normal((6, 7), (6, 7))
    x = pa.to_device(first, target, copy=True)
    f(x)
    with capture() as replay:
        y = f(x)
    x[...] = pa.to_device(second, target)
    replay()
    assert_close(y, chain(torch.tensor(second)))


def step(state, params):
    return optim.update(state, params, params, inplace=True)


@everywhere
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_raises_and_changes_nothing(target, capture, compiled):
    f, (start,) = pa.compile(step) if compiled else step, normal(5)
    params, tensor = pa.to_device([start], target, copy=True), torch.tensor(start)
    state, theirs = optim.setup(optim.Adam(lr=0.1), params), torch.optim.Adam([tensor], lr=0.1)
    for _ in range(3):  # from the second on, a generated entry would take the call
        state, params = f(state, params)
        with capture(), pytest.raises(pa.TraceError, match=r"CUDA graph.*one step count"):
            f(state, params)
        tensor.grad = tensor.clone()
        theirs.step()
    assert_close(params, [tensor])


@pytest.mark.parametrize("target", ["torch:cpu", GPUS[1]], indirect=True)
def test_a_torch_optimizer_raises_and_keeps_no_unwritten_state(target, capture):
    w = pa.to_device(np.ones(3, np.float32), target).requires_grad_()
    w.grad, optimizer = torch.ones_like(w), optim.as_torch(optim.Adam(lr=0.25), [w])
    for steps in range(2):
        with capture(), pytest.raises(pa.TraceError, match="one step count"):
            optimizer.step()
        assert bool(optimizer.state[w]) == bool(steps)
        optimizer.step()
    assert_close(w.detach(), np.full(3, 0.5, np.float32))


@everywhere
def test_a_first_call_raises(target, capture):
    f, (x,) = pa.compile(lambda x: x * 3), pa.to_device(normal(4), target)
    with capture(), pytest.raises(pa.TraceError, match="once before the capture"):
        f(x)
    assert_close(f(x), x * 3)


@pytest.mark.parametrize("target", ["numpy", "torch:cpu"], indirect=True)
def test_constants_that_a_capture_left_unwritten_are_not_kept(target, capture):
    x, outer = pa.to_device(normal(4, 4), target)
    f = pa.compile(lambda x: x + outer * 2)
    with capture(), pytest.raises(pa.TraceError, match="once before the capture"):
        f(x)
    assert f._captures.count == 0


@everywhere
def test_a_callback_raises(target, capture):
    seen, (x,) = [], pa.to_device(normal(4), target)

    def logged(x):
        pa.callback(lambda x: seen.append(1), x)
        return x + 1

    (f := pa.compile(logged))(x)
    for g in (f, logged):
        with capture(), pytest.raises(pa.TraceError, match="callback needs values"):
            g(x)
    assert seen == [1]


@everywhere
def test_a_graph_keeps_its_program(target, capture):
    f, (x,) = pa.compile(chain), pa.to_device(normal((6, 7)), target)
    f(x)
    kernels = weakref.ref(f.program(x).nodes[-1].primitive.function.__self__)
    with capture():
        f(x)
    del f
    gc.collect()
    assert kernels()


@pytest.mark.parametrize("target", ["numpy", GPUS[0]], indirect=True)
def test_cupy_s_default_pool_is_refused(target, capture):
    f, (x,) = pa.compile(chain), pa.to_device(normal((6, 7)), target)
    f(x)
    with capture(cupy.get_default_memory_pool().malloc), pytest.raises(pa.TraceError, match="pool"):
        f(x)


@everywhere
def test_a_call_that_would_escape_the_graph_raises(target, emulator, monkeypatch):
    f, (x,) = pa.compile(chain), pa.to_device(normal((6, 7)), target)
    f(x)
    others = {"cupy:0": torch_graph, "torch:cuda:0": cupy_graph}
    if str(target) in others:
        monkeypatch.undo()
    else:
        emulator.captured_streams.add(2)
    graph = others.get(str(target), contextlib.nullcontext)
    with graph(), pytest.raises(pa.TraceError, match="another stream"):
        f(x)


@pytest.mark.gpu
def test_each_library_s_capture_is_seen():
    torch.zeros(1, device="cuda")
    for graph in (torch_graph, cupy_graph):
        with graph():
            assert len(user_graphs.captured_streams()) == 1
        assert not user_graphs.captured_streams()

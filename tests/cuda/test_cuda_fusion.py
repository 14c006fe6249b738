"""Steps and fused functions as CUDA kernels, and torch's fallback, against eager NumPy."""

import copy
import dataclasses
import re
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.plugin import Site, backend_of, dtype_of, host_dtype
from portarr.program.runner import runners
from portarr_conformance import assert_close
from portarr_conformance.test_fuse import BINARY, COMPARISONS, UNARY
from portarr_ext import torch as torch_extension
from portarr_ext.cuda import driver
from portarr_ext.cuda.target import CudaTarget
from portarr_ext.torch import cuda
from portarr_ext.torch.routes import programs
from tests.cuda.conftest import GPUS
from tests.cuda.emulator import cupy_options, for_gpu
from tests.fuse.integers import integer_grid, on_integers

ON_TORCH = pytest.mark.parametrize("target", ["torch:cpu", "foreach", GPUS[1]], indirect=True)
EMULATED = pytest.mark.parametrize("target", ["numpy"], indirect=True)
SIZES = [(), (1,), (3,), (5, 7), (CudaTarget.piece,), (2 * CudaTarget.piece + 5,)]

# Rules that only change a gradient, or wrap another, share one kernel.
PARTS = [optim.WeightDecay(0.1), optim.SignDecay(0.1), optim.ClipValue(1.0), optim.ClipNorm(3.0)]
RULES = [optim.MixedPrecision(optim.Accumulate(optim.chain(*PARTS, optim.Momentum()), 2))] + [
    rule()
    for rule in vars(optim).values()
    if "lr" in getattr(rule, "__dataclass_fields__", ())
    if issubclass(rule, optim.Rule) and rule is not optim.Muon  # it multiplies matrices
]


@contextmanager
def eager():
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(runners, "numpy")
        yield


@contextmanager
def compiled():
    with pa.record() as calls:
        yield
    assert calls and all(re.search("CUDA kernels|CuPy is absent", c.reason) for c in calls), calls


def draw(shapes, seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(host_dtype(dtype)) for shape in shapes]


def train(rule, params, steps=3, inplace=True):
    state, device = optim.setup(rule, params), pa.device_of(params)
    for step in range(steps):
        grads = draw([tuple(x.shape) for x in params], step + 1, dtype_of(params[0]))
        state, params = optim.update(state, params, pa.to_device(grads, device), inplace=inplace)
    return params


def check_rule(rule, target, host, **options):
    with eager():
        expected = train(rule, [x.copy() for x in host], **options)
    with compiled():
        found = train(rule, pa.to_device(host, target, copy=True), **options)
    assert_close(found, expected, check_dtype=True)
    assert not np.array_equal(expected[-1], host[-1])


def everything(xp, a, b):
    named = [getattr(xp, name)(a) for name in UNARY]
    named += [getattr(xp, name)(a, b) for name in (*BINARY, *COMPARISONS)]
    p, q = a > 0, b > 0
    logic = [p & q, p | q, p ^ q, ~p, xp.where(p, a, 2.0), xp.full_like(a, 3.0), a, a]
    return (*named, *logic, 2.0 - a, 2.0 / a, 2.0**a, xp.maximum(a, 0.5), xp.minimum(0.5, a))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_operation_on_awkward_values(target, dtype):
    values = np.array([np.nan, -np.inf, np.inf, 0, -0.0, 1, -1, 0.5, 1.5, 2.5, -0.3, 7], dtype)
    a, b = (x.copy() for x in np.meshgrid(values, values))
    with np.errstate(all="ignore"):
        expected = everything(backend_of(a).xp, a, b)
    with compiled():
        found = pa.fuse(everything)(*pa.to_device((a, b), target))
    assert_close(found, expected, check_dtype=True)
    assert len({backend_of(y).memory(y)[0] for y in found}) == len(found)


@pytest.mark.parametrize("target", ["numpy", *GPUS], indirect=True)
def test_every_operation_on_integers(target):
    host = integer_grid()
    with compiled():
        found = pa.fuse(on_integers)(*pa.to_device(host, target))
    assert_close(found, on_integers(np, *host), rtol=0, atol=0, check_dtype=True)


@pytest.mark.parametrize("target", ["numpy", *GPUS], indirect=True)
def test_a_draw_is_one_kernel_with_the_hosts_numbers(target):
    (x,), key = draw([CudaTarget.piece + 7]), pa.random.key(3)
    with eager():
        expected = pa.dropout(x, 0.3, key), pa.random.normal(key, x.shape)
    x, key = pa.to_device((x, key), target)
    with compiled():
        dropped, normal = pa.dropout(x, 0.3, key), pa.random.normal(key, x.shape)
    assert_close(dropped, expected[0], rtol=0, atol=0, check_dtype=True)
    assert_close(normal, expected[1], rtol=2e-6, atol=0, check_dtype=True)


@pytest.mark.parametrize("target", ["numpy", "foreach", *GPUS], indirect=True)
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_every_rule_that_can_be_traced(target, rule):
    host = draw([(3,), (37,)])  # vectors, as Adafactor is not traced on matrices
    check_rule(rule, target, host, steps=6)


@pytest.mark.parametrize("inplace", [False, True])
def test_arrays_of_any_size(target, inplace):
    check_rule(optim.Adam(lr=0.1), target, draw(SIZES), inplace=inplace)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64"])
def test_other_parameter_dtypes(target, dtype):
    check_rule(optim.Adam(lr=0.1), target, draw(SIZES[1:], dtype=dtype))


def test_reductions_span_blocks_and_arrays(target):
    rule = optim.chain(optim.ClipGlobalNorm(0.5), optim.LAMB(lr=0.1))
    check_rule(rule, target, draw(SIZES), steps=2)


def test_nested_reductions_with_mixed_inputs(target):
    def spread(xp, x, keep, gain):
        centred = xp.where(keep, x - xp.mean(x), 0.0)
        return centred / xp.max(abs(centred)) * gain, xp.min(x), xp.any(keep)

    (x,) = draw([CudaTarget.piece + 3])
    for x[-1] in (9, np.nan):
        args = x, np.arange(x.size) % 3 > 0, np.array(2, np.float16)
        with compiled():
            found = pa.fuse(spread)(*pa.to_device(args, target))
        assert_close(found, tuple(map(np.asarray, spread(np, *args))))


@pytest.mark.parametrize("offset", range(4))
def test_views_at_any_alignment_leave_their_neighbours_alone(target, offset):
    def parts(whole):
        return [whole[offset : offset + 21], whole[32:45], whole[48::2]]

    (expected,) = draw([64])
    whole = pa.to_device(expected, target, copy=True)
    with eager():
        train(optim.Adam(lr=0.1), parts(expected))
    with compiled():
        train(optim.Adam(lr=0.1), parts(whole))
    assert_close(whole, expected)


@EMULATED
def test_one_launch_covers_many_arrays(target, emulator):
    check_rule(optim.Adam(lr=0.1), target, draw(range(1, 151)), steps=1)
    assert sum(name.startswith("step") for _, name, _ in emulator.launches) == 6


@EMULATED
def test_a_new_learning_rate_is_the_same_kernel(target, emulator):
    for lr in (0.1, 0.2):
        train(optim.Adam(lr=lr), draw([8]))
    assert len({source for source, name, _ in emulator.launches if name != "upload"}) == 1


@EMULATED
@pytest.mark.parametrize(("dtype", "loads"), [("float32", 4), ("bfloat16", 2)])
def test_adam_loads_vectors_and_uses_no_doubles_or_local_memory(target, emulator, dtype, loads):
    train(optim.Adam(), draw([8], dtype=dtype), steps=1)
    ptx = for_gpu(emulator.launches[-1][0], "90")
    assert len(re.findall(r"ld(?:\.global)?\.v4\.[fbu]32", ptx)) >= loads
    assert ".f64" not in ptx and ".local" not in ptx


@pytest.mark.parametrize("target", ["numpy", *GPUS], indirect=True)
def test_a_product_is_rounded_alike_wherever_it_is_used(target, emulator):
    below_top = pa.fuse(lambda xp, x, y: xp.max(x * y) - x * y)
    with compiled():
        assert float(below_top(*pa.to_device(draw([99, 99]), target)).min()) == 0
    for source, *_ in emulator.launches:  # a GPU may fuse any product that names no rounding
        assert not re.search(r"\bfma\.|\bmul(\.ftz)?\.f32", for_gpu(source))


@EMULATED
def test_an_array_past_32_bits_is_written_to_its_end(target, emulator):
    class Adding(optim.Rule):
        def apply(self, xp, state, x, dx, t):
            return state, dx - 1

    x, dx = (np.zeros(2**32 + 7, np.float16) for _ in range(2))  # only the last page is touched
    state = optim.setup(Adding(), x[:1])
    entry = state._layout.entries[0]._replace(shape=x.shape)  # `setup` would widen a copy of it
    state._layout, emulator.last_blocks = dataclasses.replace(state._layout, entries=(entry,)), 1
    optim.update(state, x, dx, inplace=True)
    assert x[-8:].tolist() == [0] + [1] * 7 and not x[:8].any()


@EMULATED
def test_a_fused_function_has_one_kernel_for_all_shapes(target, emulator):
    for x in draw([3, (5, 7), (2, 3, 4)]):
        assert_close(pa.fuse(lambda xp, x: x * x)(x), x * x)
    assert len({source for source, *_ in emulator.launches}) == 1


@ON_TORCH
def test_autograd_sees_a_step_in_place(target):
    w = torch.ones(3, requires_grad=True, device=target.partition(":")[2])
    loss = (w * w).sum()
    with compiled():
        train(optim.Adam(), [w], steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
    assert "autograd" in pa.explain(pa.fuse(lambda xp, x: x * x), w).reason


def test_the_probe_for_a_compiler_builds():
    assert ".entry probe" in for_gpu(driver.PROBE)


def test_no_option_repeats_one_of_cupys():
    spelt_out = {"-default-device": "--device-as-default-execution-space"}
    options = [spelt_out.get(o, o).lstrip("-").partition("=")[0] for o in cupy_options()]
    assert {"fmad", "ftz", "device-as-default-execution-space"} <= set(options)
    assert len(set(options)) == len(options)


def test_the_probe_runs_on_the_tensors_gpu(monkeypatch):
    def absent(gpu):
        raise RuntimeError(f"no GPU {gpu}")

    monkeypatch.setattr(cupy.cuda, "Device", absent)
    monkeypatch.setattr(programs, "missing", driver.missing.__wrapped__)
    assert "no GPU 3" in runners["torch"].target(Site(torch_extension.backend, "cuda:3"))
    monkeypatch.setattr(cupy, "__version__", "13.5.1")
    assert "upgrade cupy" in programs.missing(0)


def test_a_stream_of_any_torch_reaches_cupy(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=4096))
    assert cuda.TorchDriver(torch_extension.backend).stream(torch.ones(1)).ptr == 4096


def test_with_no_compiler_torch_takes_foreach_and_says_why(monkeypatch):
    torch_extension.backend.load_routes()
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(programs, "missing", driver.missing.__wrapped__)
    driver._kernel.cache_clear()
    monkeypatch.setitem(runners, "torch", copy.copy(runners["torch"]))
    runners["torch"].gpu_type, x = "cpu", torch.ones(2)
    route = pa.explain(optim.update, optim.setup(optim.Adam(), x), x, x)
    assert route.kind == "native" and re.match(r"torch._foreach.*portarr\[cupy\]", route.reason)

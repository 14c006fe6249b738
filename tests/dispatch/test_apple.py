"""What Apple's devices do otherwise, as far as a CPU can show it."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.plugin import backend_of, constant, host_dtype
from portarr.program.runner import runner_of
from portarr_conformance import assert_close
from portarr_ext.mlx import metal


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


@pytest.fixture
def like_mps(monkeypatch):
    """Tensors say that they are on MPS, and lack the kernels of `linalg`, until they are moved."""

    class WithoutKernels(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__.startswith("linalg_") and args[0].is_mps:
                raise NotImplementedError(f"{function.__name__} is not implemented for MPS")
            return function(*args, **kwargs or {})

    def cpu(x):
        (moved := x.clone()).has_left = True
        return moved

    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda x: not hasattr(x, "has_left")))
    monkeypatch.setattr(torch.Tensor, "cpu", cpu)
    with WithoutKernels():
        yield


def test_factorisations_that_mps_lacks_run_on_the_cpu(like_mps):
    host = np.float32([[2, 1], [1, 3]])
    a = torch.tensor(host, requires_grad=True)
    with pytest.raises(NotImplementedError):
        torch.linalg.eigh(a)
    linalg = pa.namespace(a).linalg
    assert_close(linalg.solve(a, a[0]), np.linalg.solve(host, host[0]))
    assert_close(values := linalg.eigh(a).eigenvalues, np.linalg.eigvalsh(host))
    assert_close(torch.autograd.grad(values.sum(), a)[0], np.eye(2))


def test_a_draw_from_mpss_generator_is_not_frozen(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    backend = backend_of(torch.ones(1))
    before = backend.random_state()
    assert backend.random_state() == before
    torch.rand(2, generator=generator)
    assert backend.random_state() != before


def test_a_plan_asks_about_the_autocast_of_its_own_device(monkeypatch):
    runner, x = runner_of(backend_of(torch.ones(1))), torch.ones(1)
    program = pa.compile(lambda x: x + 1).program(x)
    monkeypatch.setattr(torch.Tensor, "device", torch.device("mps"))
    for kind in "cpu", "mps":
        monkeypatch.setattr(torch, "is_autocast_enabled", lambda asked, kind=kind: asked == kind)
        assert bool(runner.declines(program, [x])) == (kind == "mps")


@pytest.fixture
def metal_kernels(monkeypatch):
    """MLX takes its GPU's routes. The width of each kernel that would be evaluated is listed."""
    monkeypatch.setattr("portarr_ext.mlx.routes.programs.on_gpu", lambda: True)
    widths = []
    for name in "eval", "async_eval":
        monkeypatch.setattr(mx, name, lambda *xs: widths.append(metal.widest_kernel(pa.leaves(xs))))
    return widths


@pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])
@pytest.mark.parametrize("rule", [optim.AdamW(), optim.NAdam(), optim.Rprop()], ids=type)
def test_a_step_over_many_parameters_fits_metals_kernels(rule, run, metal_kernels):
    params = [mx.full((3, 2), float(i)) for i in range(40)]
    state = optim.setup(optim.chain(optim.ClipGlobalNorm(1.0), rule), params)
    run(optim.update)(state, params, [x + 1 for x in params])
    assert 4 < max(metal_kernels) <= metal.MOST_ARRAYS


def _wide(*xs):
    def product(xs):
        return xs[0] if len(xs) == 1 else product(xs[::2]) * product(xs[1::2])

    return sum(xs[32:], product(xs[:32]))


@pytest.mark.parametrize("run", [pa.compile, lambda f: pa.fuse(lambda xp, *xs: f(*xs))])
def test_an_expression_too_wide_for_metal_is_not_fused(run, metal_kernels):
    xs = [mx.ones(3) for _ in range(38)]
    assert metal.widest_kernel([mx.compile(_wide)(*xs)]) > metal.MOST_ARRAYS
    f = run(_wide)
    assert "Metal takes 28" in pa.explain(f, *xs).reason
    assert metal.widest_kernel([y := f(*xs)]) == 0 and y.tolist() == [7] * 3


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

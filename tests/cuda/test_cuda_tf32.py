"""torch's convolutions keep float32, in every derivative and under each of its transformations.

On the CPU, torch's kernels are replaced by ones that give NaN where cuDNN would round to TF32.
"""

import functools

import numpy as np
import pytest
import torch
from torch import func
from torch.nn import functional as F

import portarr as pa
from portarr_conformance import assert_close
from portarr_ext.floors import older
from portarr_ext.torch import cudnn

pytestmark = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


def uses_tf32():
    if hasattr(torch.backends.cudnn, "conv"):
        return torch.backends.cudnn.conv.fp32_precision == "tf32"
    return torch.backends.cudnn.allow_tf32


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    if older(torch, "2.9"):
        pytest.skip("this torch cannot call a kernel that has been replaced")
    monkeypatch.setattr(cudnn, "rounds", lambda x: x.dtype == torch.float32)
    library = torch.library.Library("aten", "IMPL")
    for name in ("convolution", "convolution_backward"):
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")

        def spoilt(keys, x, *args, kernel=kernel):
            rounded = x.dtype == torch.float32 and uses_tf32()
            return kernel.call_boxed(keys, x * torch.nan if rounded else x, *args)

        library.impl(name, spoilt, "CPU", with_keyset=True)
    yield "cpu"
    library._destroy()


OPTIONS = {"stride": 2, "padding": 1, "groups": 2}
PAIRS = {"conv": (pa.conv, F.conv2d), "conv_transpose": (pa.conv_transpose, F.conv_transpose2d)}


def arrays(place):
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 32, 5, 4), (32, 16, 3, 3), (32,)
    return [torch.randn(shape, generator=generator).to(place) / 4 for shape in shapes]


def by_autograd(loss, x, w, b):
    """The gradients of the first three orders."""
    leaves = [a.detach().requires_grad_() for a in (x, w, b)]
    found = [loss(*leaves)]
    for _ in range(3):
        grads = torch.autograd.grad(found[-1], leaves, create_graph=True)
        found += [*grads, sum(g.square().mean() for g in grads)]
    return [a.detach() for a in found]


def second_reverse(loss, x, w, b):
    return func.grad(lambda w: func.grad(loss)(x, w, b).square().sum())(w)


def forward_over_reverse(loss, x, w, b):
    return func.jvp(func.grad(loss, (0, 1, 2)), (x, w, b), (x.cos(), w.cos(), b))[1]


def second_forward(loss, x, w, b):
    def slope(x, w):
        return func.jvp(lambda x, w: loss(x, w, b), (x, w), (x.cos(), w.cos()))[1]

    return func.jvp(slope, (x, w), (x, w))[1]


def per_example(loss, x, w, b):
    return func.vmap(func.grad(loss, (0, 1)), (0, None, None))(x[:, None], w, b)


def agrees(derivative, name, place, wrap=lambda f: f):
    def loss_of(conv):
        return lambda x, w, b: conv(x, w, b, **OPTIONS).sin().sum()

    ours, theirs = map(loss_of, PAIRS[name])
    found = wrap(functools.partial(derivative, ours))(*arrays(place))
    expected = derivative(theirs, *(a.double() for a in arrays("cpu")))
    for a, b in zip(pa.leaves([found]), pa.leaves([expected]), strict=True):
        assert_close(a.double().cpu(), b, rtol=0, atol=3e-5 * float(b.abs().max()))


def test_torch_s_own_is_seen_to_round(place):
    x, w, _ = arrays(place)
    x, w = x.repeat(8, 2, 4, 4), w.repeat(2, 4, 1, 1)
    assert not torch.allclose(F.conv2d(x, w).double(), F.conv2d(x.double(), w.double()), atol=1e-4)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(
    "derivative", [by_autograd, second_reverse, forward_over_reverse, second_forward, per_example]
)
def test_every_derivative(place, name, derivative):
    agrees(derivative, name, place)
    assert uses_tf32()


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, backend="aot_eager", fullgraph=True)


def backward_of(wrap):
    def derivative(loss, *args):
        leaves = [a.detach().requires_grad_() for a in args]
        value = (loss if args[0].dtype == torch.float64 else wrap(loss, *leaves))(*leaves)
        return value.detach(), torch.autograd.grad(value, leaves)

    return derivative


@pytest.mark.parametrize("name", PAIRS)
def test_under_torch_compile(place, name):
    agrees(backward_of(lambda loss, *_: compiled(loss)), name, place)


@pytest.mark.parametrize("derivative", [second_reverse, per_example])
def test_torch_func_under_torch_compile(place, derivative):
    agrees(derivative, "conv", place, compiled)


@pytest.mark.parametrize(
    ("name", "strict"), [("conv", True), ("conv_transpose", True), ("conv", False)]
)
def test_an_export_has_only_torch_s_operators(place, name, strict):
    def exported(loss, *args):
        class Module(torch.nn.Module):
            def forward(self, x, w, b):
                return loss(x, w, b)

        program = torch.export.export(Module(), args, strict=strict)
        assert "portarr" not in {getattr(x.target, "namespace", "") for x in program.graph.nodes}
        return program.module()

    agrees(backward_of(exported), name, place)


@pytest.mark.parametrize("seed", range(12))
def test_the_products_of_an_export_are_the_convolution_and_its_gradients(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    size, stride, gap = rng.integers(1, 4, (3, rank)).tolist()
    geometry = stride, rng.integers(0, 3, rank).tolist(), gap, 2
    x, w = (
        torch.tensor(rng.normal(size=shape), requires_grad=True)
        for shape in ((2, 4, *rng.integers(7, 10, rank)), (6, 2, *size))
    )
    y = getattr(F, f"conv{rank}d")(x, w, None, *geometry)
    expected = [*torch.autograd.grad(y, (x, w), dy := y.detach().cos()), y]
    found = [cudnn.by_products(by, x, w, dy, *geometry) for by in range(3)]
    torch.testing.assert_close(found, expected)


def test_a_batch_of_gradients_in_one_dimension(place):
    x, w = (a[..., 0].requires_grad_() for a in arrays(place)[:2])
    jacobian = functools.partial(torch.autograd.functional.jacobian, vectorize=True)
    found = jacobian(lambda x, w: pa.conv(x, w, **OPTIONS).sum(1), (x, w))
    expected = jacobian(lambda x, w: F.conv1d(x, w, **OPTIONS).sum(1), (x.double(), w.double()))
    assert_close([a.double() for a in found], [*expected], atol=1e-5)

"""torch's settings and private names, as they are in this torch and as they may be in another."""

import copy
import importlib
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad

import portarr as pa
from portarr import optim
from portarr.dispatch.constant_result import constant_result
from portarr_conformance import assert_close
from portarr_ext.torch import private

TF32 = """
import torch
from torch import backends
from portarr_ext.torch.cudnn import without_tf32

modern = hasattr(backends.cudnn, "conv")
levels = (backends, backends.cudnn, backends.cudnn.conv) if modern else ()

def rounds():
    return levels[2].fp32_precision == "tf32" if modern else backends.cudnn.allow_tf32

def state():
    seen = [rounds(), *(level.fp32_precision for level in levels)]
    if modern:  # and which of them follow the outermost
        backends.fp32_precision = "ieee"
        seen += [level.fp32_precision for level in levels]
        backends.fp32_precision = seen[1]
    return seen

for level in (None, *levels[1:]):
    if level:
        level.fp32_precision = "tf32"
    if modern:
        backends.cuda.matmul.fp32_precision = "ieee"
    before = state()
    with without_tf32():
        assert not rounds()
    assert rounds() and state() == before

torch.set_float32_matmul_precision("high")
with without_tf32():
    assert rounds()
"""


def test_tf32_is_off_for_a_convolution_and_then_as_it_was():
    subprocess.run([sys.executable, "-c", TF32], check=True)  # torch's first state cannot be set


@pytest.fixture
def changed():
    """Probes again, in a torch where a private name is gone or stands for something else."""
    with pytest.MonkeyPatch.context() as patch:

        def change(owner, name, *new):
            patch.setattr(owner, name, *new) if new else patch.delattr(owner, name)
            importlib.reload(private)

        yield change
    importlib.reload(private)


def test_this_torch_has_all_that_makes_a_step_quick():
    x = torch.ones(2, 3)
    assert not (private.transforms_active() or private.modes_active())
    assert not private.may_have_tangents()
    assert private.guard([x])(x + 1) and not private.guard([x])(x.double())
    assert vars(constant_result(lambda: 0)) == vars(
        torch.compiler.assume_constant_result(lambda: 0)
    )


@pytest.mark.parametrize("name", ["_are_functorch_transforms_active", "_len_torch_dispatch_stack"])
def test_kernels_decline_if_torch_cannot_say_who_is_watching(changed, name):
    changed(torch._C, name)
    x = torch.arange(4.0).reshape(1, 1, 4)
    assert pa.explain(pa.max_pool, x, 2).kind == "native"
    assert pa.explain(pa.fuse(lambda xp, x: x * x), x).kind == "generic"


def test_a_compiled_method_runs_under_torch_compile():
    """In its graph or, with an older torch, between two."""

    class Reversing(torch.nn.Module):
        @pa.compile
        def reversed(self, x):
            return x[::-1] * x

        def forward(self, x):
            return self.reversed(x + 1)[0]

    x = torch.tensor([1.0, 2.0], requires_grad=True)
    (y := torch.compile(Reversing(), backend="aot_eager")(x)).backward()
    assert y == 6 and x.grad.tolist() == [3, 2]


def test_each_tensor_is_asked_for_its_tangent_if_torch_cannot_be(changed):
    changed(forward_ad, "_current_level")
    assert private.may_have_tangents()


class Lenient:
    def __init__(self, *tensors, **options):
        self.check = lambda *tensors: True


@pytest.mark.parametrize("new", [(), (Lenient,)], ids=["gone", "lenient"])
def test_a_step_notices_a_new_layout_without_torchs_guards(changed, new):
    changed(torch._C._dynamo.guards, "TensorGuards", *new)
    x, dx = torch.zeros(2, 2), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    state = optim.setup(optim.SGD(1.0), x)
    for x.data in (torch.ones(2, 2), torch.ones(2, 2), torch.ones(2, 2).T):
        state, _ = optim.update(state, x, dx, inplace=True)
        assert_close(x, 1 - dx)


def test_a_module_that_cannot_be_taken_apart_safely_is_refused(changed):
    changed(torch.nn.Module, "_compiled_call_impl")
    with pytest.raises(pa.DeviceError, match=r"_compiled_call_impl.*upgrade portarr"):
        pa.leaves(type("Unseen", (torch.nn.Module,), {})())


def test_a_copied_optimiser_steps_itself_whatever_the_schedulers_marks():
    old, new = (torch.zeros(1, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([old], lr=1)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    vars(optimizer.step).clear()
    twin = copy.copy(optimizer)
    twin.step, twin.param_groups = optimizer.step, [optimizer.param_groups[0] | {"params": [new]}]
    private.rebind_step(twin)
    old.grad = new.grad = torch.ones(1)
    twin.step()
    assert (old.item(), new.item()) == (0, -1)

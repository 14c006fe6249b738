"""Every elementwise function fuses, as do operations, methods and writes."""

import numpy as np
import pytest
import torch

import portarr as pa
from portarr.dispatch.primitive import PRIMITIVES
from portarr.standard.elementwise import ELEMENTWISE
from portarr_conformance import assert_close

X = np.float32([0.25, 0.75])


def test_every_function_of_real_numbers_fuses():
    def fuses(name):
        f = pa.fuse(lambda xp, x: getattr(xp, name)(*[x] * ELEMENTWISE[name]))
        return pa.explain(f, X).kind == "kernel"

    of_floats = [name for name in ELEMENTWISE if not name.startswith("bitwise")]
    assert [name for name in of_floats if not fuses(name)] == []
    primitives = {name for name, primitive in PRIMITIVES.items() if primitive.elementwise}
    assert primitives - {*ELEMENTWISE} == {"astype", "materialise", "stop_gradient"}


@pa.fuse
def mixed(xp, x):
    y = pa.relu(x - 0.5) + pa.gelu(x, approximate=True) + xp.logaddexp(x, 1.0) + x % 0.5
    y += x.sum()
    return y


@pytest.mark.parametrize("device", ["numpy", "dask"])
def test_operations_methods_and_writes_fuse_on_the_tape_too(device):
    x = torch.tensor(X, requires_grad=True)
    y = torch.relu(x - 0.5) + torch.nn.functional.gelu(x, approximate="tanh") + x % 0.5
    total = (y + torch.logaddexp(x, torch.ones(2)) + x.sum()).sum()
    total.backward()
    with pa.record() as calls:
        found = pa.value_and_grad(lambda x: mixed(x).sum())(pa.to_device(X, device))
    assert_close(found, (total.detach(), x.grad))
    assert [(call.op, call.kind) for call in calls] == [
        ("mixed", "kernel"),
        ("mixed_grad", "kernel"),
    ]

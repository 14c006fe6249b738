"""Nothing in the table is missing from a graph, nor anything in a graph from a compiler."""

import importlib
import pkgutil

import numpy as np
import pytest
import torch

import portarr as pa
import portarr_ext
from portarr.dispatch.interpreter import site_of
from portarr.dispatch.primitive import table
from portarr.fusion import Compiler
from portarr.fusion.graph import INTEGER_OPERATIONS, OPERATIONS
from portarr.fusion.trace import Tracer
from portarr.standard.elementwise import ELEMENTWISE
from portarr_conformance import assert_close
from portarr_conformance.test_fuse import every_node

X = np.float32([0.25, 0.75])


def test_every_function_of_real_numbers_fuses():
    def fuses(name):
        f = pa.fuse(lambda xp, x: getattr(xp, name)(*[x] * ELEMENTWISE[name]))
        return pa.explain(f, X).kind == "kernel"

    of_floats = [name for name in ELEMENTWISE if not name.startswith("bitwise")]
    assert [name for name in of_floats if not fuses(name)] == ["nextafter"]
    primitives = {name for name, primitive in table.items() if primitive.elementwise}
    assert primitives - {*ELEMENTWISE} == {"astype", "materialise", "stop_gradient"}


def test_the_kit_gives_each_compiler_every_node():
    with Tracer(*site_of(X), "float32", X.shape) as tracer:
        a, b = (tracer.input("float32", X.shape) for _ in "ab")
        every_node(pa.namespace(a), a, b)
    assert {node.op for node in tracer.nodes} == OPERATIONS - INTEGER_OPERATIONS


def descendants(cls):
    return [found for child in cls.__subclasses__() for found in (child, *descendants(child))]


def test_each_compiler_that_ships_takes_every_node():
    for module in pkgutil.walk_packages(portarr_ext.__path__, "portarr_ext."):
        importlib.import_module(module.name)
    ours = [cls for cls in descendants(Compiler) if cls.__module__.startswith("portarr_ext.")]
    assert len(ours) >= 7
    lacking = {cls.__name__: OPERATIONS - cls.operations for cls in ours}
    assert lacking.pop("ForeachCompiler") == INTEGER_OPERATIONS  # it computes only in floats
    assert not any(lacking.values()), lacking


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

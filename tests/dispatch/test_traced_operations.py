"""A user's operation under `torch.compile(fullgraph=True)`, which cannot follow a tree's walk."""

import dataclasses

import pytest
import torch

import portarr as pa


@dataclasses.dataclass
class Settings:
    scale: float


def traced(f):
    return torch.compile(f, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("has_rule", [False, True])
def test_it_may_take_an_object_of_settings(has_rule):
    scaled, settings = pa.op(lambda x, settings: x * settings.scale), Settings(2.0)
    if has_rule:
        scaled.gradient(lambda dy, y, x, settings: (dy * 10 * settings.scale,))
    f = traced(lambda x: scaled(x, settings).sum())
    for settings.scale in (2.0, 3.0):
        (y := f(x := torch.ones(1, requires_grad=True))).backward()
        assert (y.item(), x.grad.item()) == (settings.scale, 10**has_rule * settings.scale)


def test_one_with_no_rule_may_return_a_dict():
    both = pa.op(lambda x: {"double": 2 * x, "square": x * x})
    traced(lambda x: sum(both(x).values()))(x := torch.tensor(3.0, requires_grad=True)).backward()
    assert x.grad == 8

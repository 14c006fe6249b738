"""A rule or a route that runs later never sees an argument that has changed since its call."""

import dataclasses

import numpy as np
import pytest

import portarr as pa


@dataclasses.dataclass
class Settings:
    factor: float


@pa.op
def scaled(x, settings):
    return (x["x"] if type(x) is dict else x) * settings.factor


@scaled.gradient
def _(dy, y, x, settings):
    return ({"x": dy * settings.factor} if type(x) is dict else dy * settings.factor,)


scaled.register("numpy")(scaled.__wrapped__)


def twice(x, change, call=scaled):
    settings = Settings(2.0)
    return (call(x, settings) + call(x, change(settings))).sum()


def in_place(settings):
    settings.factor = 3.0
    return settings


def copied(settings):
    return dataclasses.replace(settings, factor=3.0)


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu:0", "mlx"])
@pytest.mark.parametrize(
    "transform", [pa.value_and_grad, lambda f: pa.compile(pa.value_and_grad(f))]
)
@pytest.mark.parametrize(
    "call", [scaled, lambda x, settings: scaled({"x": x}, settings=settings)], ids=["plain", "tree"]
)
def test_a_gradient_is_right_or_raises(device, transform, call):
    x = pa.to_device(np.ones(1, np.float32), device)
    assert float(transform(lambda x: twice(x, copied, call))(x)[1][0]) == 5
    try:
        found = transform(lambda x: twice(x, in_place, call))(x)[1]
    except pa.TraceError as error:
        assert "an argument of scaled was changed" in str(error)
    else:  # JAX may take a rule at once
        assert float(found[0]) == 5


def test_a_compiled_route_raises():
    with pytest.raises(pa.TraceError, match="give each call its own copy"):
        pa.compile(lambda x: twice(x, in_place))(np.ones(1))


def test_settings_may_change_between_compiled_calls():
    settings = Settings(2.0)
    f = pa.compile(pa.value_and_grad(lambda x: scaled(x, settings).sum()))
    assert f(np.ones(1))[1] == 2
    in_place(settings)
    assert f(np.ones(1))[1] == 3

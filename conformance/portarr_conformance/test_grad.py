"""What `value_and_grad` promises on every backend: trees, ties, dtypes and errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import Array, astype, dtype_of
from portarr_conformance import assert_close


def vector(device: pa.Device, *values: float) -> Array:
    return pa.to_device(np.array(values, np.float32), device)


def total(x: Array) -> Array:
    return pa.namespace(x).sum(x)


@dataclass
class Model:
    w: Any
    unused: Any
    steps: Any
    name: str


def test_an_unregistered_class_gets_gradients_of_its_own_type(device: pa.Device) -> None:
    steps = pa.to_device(np.array([7], np.int32), device)
    model = Model(vector(device, 1, 2), vector(device, 5, 6), steps, "tiny")

    def loss(model: Model, x: Array, *, scale: float) -> Array:
        assert model.name == "tiny"
        return total(model.w * model.w * x) * scale

    value, grads = pa.value_and_grad(loss)(model, vector(device, 3, 4), scale=2.0)
    assert type(grads) is Model
    assert_close((value, grads), (38, Model([12, 32], [0, 0], None, "tiny")))
    assert pa.device_of((value, grads, model)) == device
    assert value.shape == ()


def test_a_tied_array_has_its_total_at_its_first_path(device: pa.Device) -> None:
    w = vector(device, 1, 2)
    layer = {"w": vector(device, 3, 4)}
    params = {"in": w, "layers": [layer, layer], "out": w}

    def loss(p: Any) -> Array:
        assert p["in"] is p["out"]
        return total(p["in"] * p["layers"][0]["w"] + p["out"] * p["layers"][1]["w"])

    grads = pa.value_and_grad(loss)(params)[1]
    assert_close(grads, {"in": [6, 8], "layers": [{"w": [2, 4]}, {"w": None}], "out": None})
    state = pa.optim.setup(pa.optim.SGD(lr=0.5), params)
    stepped = pa.optim.update(state, params, grads)[1]
    assert_close([stepped["out"], stepped["layers"][1]["w"]], [[-2, -2], [2, 2]])


def test_equal_gradients_are_not_tied(device: pa.Device) -> None:
    params = [vector(device, 1, 2), vector(device, 3, 4)]
    grads = pa.value_and_grad(lambda p: total((p[0] + p[1]) * vector(device, 5, 6)))(params)[1]
    assert_close(pa.leaves(grads), [[5, 6], [5, 6]])


def test_aux_is_any_tree_and_comes_back_plain(device: pa.Device) -> None:
    def loss(w: Array) -> tuple[Array, Model]:
        square = w * w
        return total(square), Model(square, square, np.arange(2), "aux")

    w = vector(device, 1, 2)
    (value, aux), grad = pa.value_and_grad(loss, has_aux=True)(w)
    assert_close((value, aux, grad), (5, Model([1, 4], [1, 4], [0, 1], "aux"), [2, 4]))
    assert type(aux.w) is type(w)
    assert aux.w is aux.unused


def test_stop_gradient(device: pa.Device) -> None:
    w = vector(device, 1, 2)
    assert_close(pa.value_and_grad(lambda w: total(w * pa.stop_gradient([w])[0]))(w)[1], [1, 2])
    assert_close(pa.value_and_grad(lambda w: total(pa.stop_gradient(w)))(w), (3, [0, 0]))
    assert_close(pa.stop_gradient(w), [1, 2])


def test_a_closed_over_parameter_is_a_constant(device: pa.Device) -> None:
    w = vector(device, 1, 2)
    assert_close(pa.value_and_grad(lambda x: total(x * w))(w)[1], [1, 2])


def test_a_gradient_has_its_arrays_dtype(device: pa.Device) -> None:
    for dtype in sorted(device.dtypes & {"float16", "bfloat16", "float32", "float64"})[:2]:
        w = astype(vector(device, 1, 2), dtype)
        grad = pa.value_and_grad(lambda w: total(astype(w, "float32") * vector(device, 3, 4)))(w)[1]
        assert dtype_of(grad) == dtype
        assert_close(grad, [3, 4])


def test_portarrs_functions_work_inside(device: pa.Device) -> None:
    def loss(params: Any) -> Array:
        assert pa.device_of(params) == device
        x = pa.adapt(np.array([3.0, 4.0]), params)
        doubled = pa.fmap(lambda w: 2 * w, pa.to_device(params, device, copy=True))
        return total(pa.ravel(doubled)[0] * x + pa.similar(params["w"], fill=1))

    assert_close(pa.value_and_grad(loss)({"w": vector(device, 1, 2)}), (24, {"w": [6, 8]}))


def test_a_users_operation_and_fused_function_need_no_rule(device: pa.Device) -> None:
    square = pa.op(lambda x: x * x)
    product = pa.fuse(lambda xp, a, b: xp.multiply(a, b))
    w = vector(device, 1, 2)
    assert_close(pa.value_and_grad(lambda w: total(product(square(w), w)))(w), (9, [3, 12]))


@pytest.mark.parametrize(
    ("loss", "has_aux", "message"),
    [
        (lambda w: w, False, r"scalar loss.*shape \(2,\)"),
        (lambda w: w[:1], False, r"scalar loss.*shape \(1,\)"),
        (lambda w: 1.0, False, "scalar loss.*a float"),
        (lambda w: astype(total(w), "int32"), False, "scalar loss.*int32"),
        (lambda w: (total(w), w), False, "has_aux=True"),
        (total, True, r"\(loss, aux\)"),
    ],
)
def test_a_loss_that_is_not_a_scalar_raises(
    device: pa.Device, loss: Any, has_aux: bool, message: str
) -> None:
    w = vector(device, 1, 2)
    with pytest.raises(pa.GradientError, match=message):
        pa.value_and_grad(loss, has_aux=has_aux)(w)
    assert_close(pa.value_and_grad(total)(w)[1], [1, 1])


def test_nothing_to_differentiate_raises(device: pa.Device) -> None:
    with pytest.raises(pa.GradientError, match="nothing to differentiate"):
        pa.value_and_grad(total)(pa.to_device(np.array([1, 2], np.int32), device))

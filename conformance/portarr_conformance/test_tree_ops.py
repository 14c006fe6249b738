"""A user's operation takes and returns trees, and so does its rule."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

W, B = np.float32([[1, 2], [3, 5]]), np.float32([[0.5, -1], [2, 4]])
each_way = pytest.mark.parametrize("run", [lambda f: f, pa.compile], ids=["plain", "compiled"])


@dataclass
class Layer:
    w: Any
    rest: dict[str, Any]


class Pair(NamedTuple):
    first: Any
    second: Any


def layer_of(w, b, scale=2.0):
    return Layer(w, {"b": [None, b], "scale": scale, "name": "layer"})


def affine(with_rule=True):
    """An operation whose rule gives ten times the derivative, which shows that it was used."""

    @pa.op
    def affine(layer, inputs):
        y = layer.rest["scale"] * layer.w * inputs.first + layer.rest["b"][1] * inputs.second
        return {"y": y, "more": {"total": pa.namespace(y).sum(y), "name": layer.rest["name"]}}

    def rule(dy, y, layer, inputs):
        assert y["more"]["name"] == "layer"
        d, scale = 10 * (dy["y"] + dy["more"]["total"]), layer.rest["scale"]
        rest = {"name": None, "scale": None, "b": [None, lambda: d * inputs.second]}
        by_layer = {"rest": rest, "w": d * scale * inputs.first}
        return by_layer, lambda: Pair(d * scale * layer.w, d * layer.rest["b"][1])

    if with_rule:
        affine.gradient(rule)
    return affine


def loss_of(operation):
    def loss(params):
        w, b = params
        result = operation(layer_of(w, b), inputs=Pair(w, w))  # one array, at three paths
        return pa.namespace(w).sum(result["y"]) + 2 * result["more"]["total"]

    return loss


@pytest.mark.parametrize("with_rule", [True, False], ids=["rule", "body"])
@each_way
def test_gradients_of_trees(device, run, with_rule):
    loss, params = loss_of(affine(with_rule)), pa.to_device([W, B], device)
    factor, values = 30 if with_rule else 3, 3 * (2 * W * W + B * W).sum(axis=1)
    expected = [factor * (4 * W + B), factor * W]

    def total(params):
        return pa.namespace(*params).sum(pa.vmap(loss)(params))

    for f in (loss, total):
        assert_close(run(pa.value_and_grad(f))(params), (values.sum(), expected))
    assert_close(pa.value_and_grad(run(loss))(params), (values.sum(), expected))
    assert_close(run(pa.vmap(pa.value_and_grad(loss)))(params), (values, expected))


def test_a_rule_over_trees_is_differentiated_again(device):
    def slope(params):
        return pa.namespace(*params).sum(pa.value_and_grad(loss_of(affine()))(params)[1][0])

    grads = pa.value_and_grad(slope)(pa.to_device([W, B], device))[1]
    assert_close(grads, [np.full_like(W, 120), np.full_like(W, 30)])


@each_way
def test_a_route_gets_trees_and_may_order_its_keys_otherwise(device, run):
    @pa.op
    def both(tree, options):
        return {"sum": tree["a"] + tree["b"], "product": options["by"][0] * tree["a"] * tree["b"]}

    @both.register(device.backend, declines=lambda tree, _: "flat" if tree["a"].ndim < 2 else None)
    def routed(tree, options):
        assert type(options["by"][0]) is float
        return dict(reversed(both.__wrapped__(tree, options).items()))

    tree, f = pa.to_device({"b": B, "a": W}, device), run(lambda *args: both(*args))
    for by in (2.0, 3.0):
        with pa.record() as taken:
            assert_close(f(tree, {"by": (by,)}), {"sum": W + B, "product": by * W * B})
        assert [route.kind for route in taken if route.op == "both"][-1] == "native"
    assert pa.explain(both, pa.fmap(lambda x: x[0, :], tree), {"by": (2.0,)}).kind == "generic"


@each_way
def test_an_implicit_gradient_of_a_callback_over_trees(device, run):
    def on_host(cubic):
        roots = np.roots([1, 0, float(cubic["a"]), -float(cubic["b"])])
        return {"x": float(roots[np.argmin(abs(roots.imag))].real)}

    @pa.op
    def root_of(cubic):
        return pa.callback(on_host, cubic, like={"x": cubic["a"]})

    @root_of.gradient
    def _(dy, y, cubic):
        db = dy["x"] / (3 * y["x"] ** 2 + cubic["a"])
        return ({"a": -y["x"] * db, "b": db},)

    cubics = pa.to_device({"a": np.float32([1, 1]), "b": np.float32([2, 10])}, device)
    found = run(pa.vmap(pa.value_and_grad(lambda cubic: root_of(cubic)["x"])))(cubics)
    slopes = {"a": np.float32([-1 / 4, -2 / 13]), "b": np.float32([1 / 4, 1 / 13])}
    assert_close(found, (np.float32([1, 2]), slopes))
    first = {name: x[0] for name, x in cubics.items()}  # NumPy's are scalars
    assert_close(root_of(first), {"x": 1.0})


def test_integers_in_the_trees_need_no_gradient(device):
    @pa.op
    def counted(tree):
        return {"y": 2 * tree["w"], "count": tree["count"] + 1}

    counted.gradient(lambda dy, y, tree: ({"w": 20 * dy["y"], "count": None},))

    @pa.remat
    def loss(w, count):
        xp, result = pa.namespace(w), counted({"w": w, "count": count})
        return xp.sum(result["y"] * xp.astype(result["count"], w.dtype))

    grads = pa.value_and_grad(loss)(*pa.to_device((W, np.int32([0, 1])), device))[1]
    assert_close(grads, [[20, 40], [20, 40]])


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (lambda dy: {"a": dy}, "product gave a tree unlike its argument 0: .* differ at 'b'"),
        (lambda dy: dy, "product gave a tree unlike its argument 0: .* differ at the root"),
        (lambda dy: {"a": dy, "b": dy[:1, :]}, r"shape \(1, 2\) for its argument 'tree' at 'b'"),
    ],
)
def test_a_wrong_gradient_is_named_by_its_path(device, entry, message):
    @pa.op
    def product(tree):
        return tree["a"] * tree["b"]

    product.gradient(lambda dy, y, tree: (entry(dy),))
    tree = pa.to_device({"b": B, "a": W}, device)
    with pytest.raises(pa.GradientError, match=message):
        pa.value_and_grad(lambda tree: pa.namespace(tree["a"]).sum(product(tree)))(tree)


@each_way
def test_a_rule_holds_for_an_operation_made_of_one_of_portarrs(device, run):
    spike, slope = pa.op(pa.sigmoid), [2.0]
    spike.gradient(lambda dy, y, x: (dy * slope[0],))
    gradient = run(pa.value_and_grad(lambda x: pa.namespace(x).sum(spike(x))))
    for slope[0] in (2.0, 3.0):
        assert_close(gradient(pa.to_device(W, device))[1], np.full_like(W, slope[0]))

"""Gradients by torch's, JAX's and MLX's own autodiff."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

NATIVE = ["torch:cpu", "jax:cpu:0", "mlx"]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(5, 4)
        self.rnn = torch.nn.GRU(4, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        self.twice = torch.nn.Sequential(*[torch.nn.Linear(4, 4)] * 2)
        self.head = torch.nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)

    def forward(self, ids):
        return self.head(self.twice(self.norm(self.rnn(self.embed(ids))[0]))).square().mean()


IDS = torch.tensor([0, 3, 3, 1])


def test_a_torch_module_matches_backward_and_is_left_as_it_was():
    net, twin = Net(), Net()
    net.norm.bias.grad = marker = torch.full((4,), 7.0)
    with torch.no_grad():
        value, grads = pa.value_and_grad(lambda net: net(IDS))(net)
    expected = twin(IDS)
    expected.backward()

    assert_close(value, expected)
    assert not any(x.requires_grad for x in pa.leaves([value, grads]))
    assert_close(grads.embed.weight, twin.embed.weight.grad)
    assert_close(grads.twice[0].weight, twin.twice[0].weight.grad)
    assert_close(grads, pa.grads_of(twin))
    assert grads.head.weight is grads.head.bias is grads.twice[1].weight is None
    assert grads.norm.running_mean is None
    assert_close(net.norm.running_mean, twin.norm.running_mean)
    assert [name for name, p in net.named_parameters() if p.grad is not None] == ["norm.bias"]
    assert net.norm.bias.grad is marker
    assert_close(marker, [7] * 4)
    assert [name for name, p in net.named_parameters() if not p.requires_grad] == ["head.bias"]

    stepped = optim.update(optim.setup(optim.SGD(lr=0.1), net), net, grads)[1]
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert_close(dict(stepped.named_parameters()), dict(twin.named_parameters()))
    assert_close(stepped(IDS), twin(IDS))


def test_plain_tensors_do_not_come_to_require_grad():
    with torch.inference_mode():
        w = torch.ones(2)
        assert_close(pa.value_and_grad(lambda w: (w * w).sum())(w)[1], [2, 2])
    assert not w.requires_grad


def test_torch_gradients_can_be_written_one_by_one():
    params = [torch.ones(2) for _ in range(3)]
    grads = pa.value_and_grad(lambda p: ((p[0] + p[1]) * 2).sum() + p[2].sum())(params)[1]
    for grad in grads:
        grad += 1
    assert_close(grads, [[3, 3], [3, 3], [2, 2]])


def test_a_state_dicts_ties_are_ties():
    params = Net().state_dict()
    grads = pa.value_and_grad(lambda p: (p["embed.weight"] + 2 * p["head.weight"]).sum())(params)[1]
    assert_close(grads["embed.weight"], np.full((5, 4), 3))
    assert grads["head.weight"] is None


def test_grads_of_adds_up_two_tensors_on_one_memory():
    a = torch.ones(2, requires_grad=True)
    b, unused = a.detach().requires_grad_(), torch.ones(1, requires_grad=True)
    (a + 2 * b).sum().backward()
    assert_close(pa.grads_of([a, b, unused, IDS]), [[3, 3], None, None, None])


def test_grads_of_refuses_what_can_have_none():
    with pytest.raises(pa.GradientError, match="'w' was computed from other tensors"):
        pa.grads_of({"w": 2 * torch.ones(2, requires_grad=True)})
    with pytest.raises(pa.ArgumentTypeError, match=r"'w'.*use value_and_grad"):
        pa.grads_of({"w": np.ones(2)})


def test_a_torch_optimiser_may_share_the_tree():
    layer = torch.nn.Linear(2, 1)
    run = {"layer": layer, "optimiser": torch.optim.Adam(layer.parameters())}
    layer(torch.ones(2)).backward()
    run["optimiser"].step()
    grads = pa.value_and_grad(lambda run: run["layer"](torch.ones(2)).sum())(run)[1]
    assert_close(pa.leaves(grads), [[[1, 1]], [1]])


def test_an_mlx_module_matches_mlxs_own():
    net = mlx.nn.Sequential(mlx.nn.Linear(2, 3), mlx.nn.Linear(3, 1))
    net.layers[0].freeze(keys="bias")

    def loss(net):
        return net(mx.ones(2)).sum()

    value, grads = pa.value_and_grad(loss)(net)
    own_value, own = mlx.nn.value_and_grad(net, loss)(net)
    assert_close([value, pa.leaves(grads)], [own_value, pa.leaves(own)])
    assert grads.layers[0]["bias"] is None
    stepped = optim.update(optim.setup(optim.SGD(lr=1), net), net, grads)[1]
    assert_close(stepped.layers[1].bias, net.layers[1].bias - 1)


def test_a_write_inside_f_does_not_reach_the_callers_mlx_array():
    def loss(w):
        w[0] = 5
        return (w * w).sum()

    w = mx.ones(2)
    assert_close((pa.value_and_grad(loss)(w), w), ((26, [0, 2]), [1, 1]))


def test_it_works_under_jit_and_vmap():
    def loss(params, x):
        return jnp.sum(params["w"] * x) ** 2, {"x": x}

    step = jax.jit(jax.vmap(pa.value_and_grad(loss, has_aux=True), (None, 0)))
    found = step({"w": jnp.ones(2), "n": jnp.arange(2)}, 2 * jnp.eye(2))
    assert_close(found, (([4, 4], {"x": 2 * np.eye(2)}), {"w": 8 * np.eye(2), "n": None}))


def test_jax_gradients_are_where_their_parameters_are():
    params = pa.to_device([np.ones(2, np.float32), np.ones(2, np.float32)], "jax:cpu:1")
    assert pa.device_of(pa.value_and_grad(lambda p: p[0].sum())(params)) == "jax:cpu:1"


@pytest.mark.parametrize("device", NATIVE)
def test_a_nested_call_gives_second_derivatives(device):
    x = pa.to_device(np.array(2, np.float32), device)
    slope = pa.value_and_grad(lambda x: x * x * x)
    assert_close(pa.value_and_grad(lambda x: slope(x)[1] + slope(x)[0])(x), (20, 24))


@pytest.mark.parametrize("device", NATIVE)
def test_a_complex_gradient_points_uphill(device):
    z = pa.to_device(np.array([3 + 4j], np.complex64), device)
    assert_close(pa.value_and_grad(lambda z: abs(z).sum())(z)[1], [0.6 + 0.8j])


@pytest.mark.parametrize("device", NATIVE[:2])
def test_a_loss_that_ignores_its_argument_warns(device):
    w = pa.to_device(np.ones(2, np.float32), device)
    with pytest.warns(pa.PortarrWarning, match="does not depend"):
        assert_close(pa.value_and_grad(lambda _: w.sum())(w)[1], [0, 0])


def test_a_loss_on_another_backend_raises():
    with pytest.raises(pa.GradientError, match="loss on numpy for parameters on torch"):
        pa.value_and_grad(lambda w: pa.to_device(w, "numpy").sum())(torch.ones(2))


@pytest.mark.parametrize(
    ("change", "slope"),
    [
        (lambda m: pa.fmap(lambda w: 2 * w, m), 2),
        (lambda m: pa.to_device(m, "torch:cpu", dtype="bfloat16"), 1),
        (lambda m: pa.optim.update(pa.optim.setup(pa.optim.SGD(0.25), m), m, m)[1], 0.75),
    ],
)
def test_a_torch_module_may_be_rebuilt_inside_f(change, slope):
    grads = pa.value_and_grad(lambda m: change(m).weight.sum())(torch.nn.Linear(1, 1))[1]
    assert grads.weight.item() == slope

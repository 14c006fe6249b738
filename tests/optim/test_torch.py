"""Steps on torch's modules and parameters, and `as_torch`."""

import copy
import io

import pytest
import torch
from torch import nn

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

X = torch.linspace(-1, 1, 12).reshape(4, 3)


def model():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3))
    net[3].weight = net[0].weight
    net[1].weight.requires_grad_(False)
    return net


def loss(net):
    return (net(X) - X.flip(0)).square().sum()


def train(net, optimizer, scheduler=None, steps=5):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
    return net.state_dict()


@pytest.mark.parametrize("inplace", [False, True])
def test_a_module_trains_as_it_does_with_torch(inplace):
    net = start = model()
    state = optim.setup(optim.Adam(0.1), net)
    assert list(state.leaves) == ["0.weight", "1.bias", "3.bias"]
    for _ in range(5):
        net.zero_grad()
        loss(net).backward()
        state, net = optim.update(state, net, pa.grads_of(net), inplace=inplace)
    assert (net is start) == inplace and net[3].weight is net[0].weight
    assert all(type(x) is nn.Parameter and x.is_leaf for x in net.parameters())
    reference = model()
    assert_close(net.state_dict(), train(reference, torch.optim.Adam(reference.parameters(), 0.1)))


def test_torchs_own_tied_gradients_are_never_doubled():
    w = torch.ones(1, requires_grad=True)
    ((w + w) ** 2).sum().backward()
    state = optim.setup(optim.SGD(0.125), [w, w])
    for grads in ([w.grad, w.grad], [w.grad.detach(), w.grad.detach()]):
        with pytest.raises(pa.TieError):
            optim.update(state, [w, w], grads)
        assert optim.update(state, [w, w], grads, tied_grads="once")[1][0].item() == 0
    new = optim.update(state, [w, w], pa.grads_of([w, w]))[1][0]
    assert (new.item(), new.requires_grad, new.is_leaf, new.grad) == (0, True, True, None)


def test_a_parameter_frozen_after_setup_is_skipped_and_one_thawed_raises():
    net = model()
    state = optim.setup(optim.SGD(1.0), net)
    grads = {name: torch.ones_like(x) for name, x in net.named_parameters()}
    net[1].bias.requires_grad_(False)
    assert optim.update(state, net, grads)[1][1].bias.tolist() == [0, 0, 0]
    net[1].weight.requires_grad_(True)
    with pytest.raises(pa.TreeError, match=r"'1\.weight' has a gradient but no optimiser state"):
        optim.update(state, net, grads)


def test_sparse_and_misplaced_gradients_raise():
    x = torch.ones(2)
    state = optim.setup(optim.SGD(), [x, x.clone()])
    for bad, message in [(x.to_sparse(), "to_dense"), (x.numpy(), "numpy"), (x.to("meta"), "meta")]:
        with pytest.raises(pa.PortarrError, match=f"'1' is.*{message}"):
            optim.update(state, [x, x.clone()], [x, bad])


def test_state_left_on_another_device_raises_with_the_remedy():
    params = {"encoder": [torch.ones(2)]}
    state = pa.to_device(optim.setup(optim.Adam(), params), "numpy")
    with pytest.raises(pa.DeviceError, match=r"'encoder\.0' is on numpy .* to_device\(\(state"):
        optim.update(state, params, params)


def test_as_torch_takes_groups_and_schedulers():
    def run(make):
        net = model()
        groups = [{"params": [net[0].weight]}, {"params": [net[3].bias], "weight_decay": 0.5}]
        optimizer = make(groups)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=8)
        assert isinstance(optimizer, torch.optim.Optimizer)
        return train(net, optimizer, cycle)

    assert_close(run(lambda groups: optim.as_torch(optim.AdamW(), groups)), run(torch.optim.AdamW))
    with pytest.raises(pa.ArgumentError, match="lr must be"):
        optim.as_torch(optim.Adam(), [{"params": model().parameters(), "lr": -1}])


def test_as_torch_resumes_with_its_float32_state():
    rule = optim.MixedPrecision(optim.Adam(optim.Linear(0.01, 9)))
    xs = [nn.Parameter(torch.ones(3, dtype=torch.bfloat16))]

    def step(optimizer):
        (x,) = optimizer.param_groups[0]["params"]
        optimizer.step(lambda: setattr(x, "grad", X[0].bfloat16()))
        return optimizer.state[x]

    first = optim.as_torch(rule, xs)
    step(first)
    torch.save(first.state_dict(), file := io.BytesIO())
    second, third = optim.as_torch(rule, copy.deepcopy(xs)), copy.deepcopy(first)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    expected = step(first)
    assert expected["step"] == 2 and expected["state"][0].dtype == torch.float32
    for resumed in (second, third):
        assert_close(step(resumed), expected, rtol=0, atol=0, check_dtype=True)


def test_as_torch_skips_the_steps_that_a_grad_scaler_rejects():
    x = nn.Parameter(torch.ones(1))
    optimizer, scaler = optim.as_torch(optim.SGD(0.25), [x]), torch.amp.GradScaler("cpu")
    for factor in (1.0, torch.inf, 2.0):
        optimizer.zero_grad()
        scaler.scale(factor * x.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (x.item(), optimizer.state[x]["step"]) == (0.25, 2)


def test_a_thawed_parameter_needs_its_gradient_again():
    params = {name: nn.Parameter(torch.ones(1)) for name in "ab"}
    state, grads = optim.setup(optim.SGD(), params), {"a": torch.ones(1)}
    params["b"].requires_grad_(False)
    state, params = optim.update(state, params, grads, inplace=True)
    params["b"].requires_grad_(True)
    with pytest.raises(pa.TreeError, match="grads has nothing at 'b'"):
        optim.update(state, params, grads, inplace=True)


def test_a_group_turns_off_the_decay_of_a_whole_chain():
    weight, bias = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    groups = [{"params": [weight]}, {"params": [bias], "weight_decay": 0}]
    optimizer = optim.as_torch(optim.chain(optim.WeightDecay(0.5), optim.SGD(1.0)), groups)
    weight.grad, bias.grad = torch.zeros(1), torch.zeros(1)
    optimizer.step()
    assert (weight.item(), bias.item()) == (0.5, 1)


def test_as_torch_takes_a_rule_whose_init_depends_on_the_size():
    class Blocks(optim.SGD):
        def init(self, xp, x):
            return xp.zeros_like(xp.reshape(x, (-1, 2))[:, 0])

    x = nn.Parameter(torch.ones(4))
    x.grad = torch.ones(4)
    optim.as_torch(Blocks(0.5), [x]).step()
    assert x.tolist() == [0.5] * 4


def test_as_torch_refuses_two_parameters_on_one_memory():
    a = nn.Parameter(torch.ones(2))
    b = nn.Parameter(a.data)
    (a + b).sum().backward()
    with pytest.raises(pa.TieError, match="one array"):
        optim.as_torch(optim.SGD(), [a, b]).step()
    assert a.tolist() == [1, 1]


def test_as_torch_steps_a_plain_tensor_that_was_given_a_gradient():
    master, frozen = torch.ones(1), nn.Parameter(torch.ones(1), requires_grad=False)
    master.grad = frozen.grad = torch.ones(1)
    optim.as_torch(optim.SGD(lr=0.5), [master, frozen]).step()
    assert (master.item(), frozen.item()) == (0.5, 1)


def test_as_torch_refuses_the_state_of_torchs_own_optimiser():
    saved = {"state": {0: {"momentum_buffer": X}}, "param_groups": [{"params": [0]}]}
    with pytest.raises(pa.ArgumentError, match="another optimiser's"):
        optim.as_torch(optim.Momentum(), [X]).load_state_dict(saved)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_step_inside_value_and_grad_is_followed(inplace):
    def f(w):
        state, grad = optim.setup(optim.SGD(lr=0.25), w), pa.value_and_grad(lambda w: w @ w)(w)[1]
        stepped = optim.update(state, w, grad, inplace=inplace)[1]
        return stepped @ stepped

    assert_close(pa.value_and_grad(f)(X[0])[1], X[0] / 2)

"""A compiled function inside `torch.compile`, against the same work written in torch."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.exc import Unsupported
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_ext.torch.dynamo import operators

SCALE = 2.0


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def whole(f, backend="aot_eager", **options):
    """`f` as one graph. Its `counter` says how often it was traced."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(f, fullgraph=True, backend=counter, **options)
    compiled.counter = counter
    return compiled


def learning(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def with_gradients(y, *xs):
    return y, torch.autograd.grad(y.sum(), xs)


def recurrence(shift, length=4):
    """A scan, a branch, a loop and an outer array: in portarr, and in torch."""

    @pa.compile
    def ours(params, x, rate):
        xp = pa.namespace(x)
        step = lambda x, _: (rate * xp.tanh(x @ params["w"] + shift), None)  # noqa: E731
        x, _ = pa.scan(step, x, length=length)
        x = pa.cond(xp.sum(x) > 0, lambda: x * x, lambda: xp.sin(x))
        total = pa.while_loop(lambda y: y < 9, lambda y: y * y + 1, xp.sum(x), max_steps=3)
        return {"total": total, "rows": (x, None)}

    def theirs(params, x, rate):
        for _ in range(length):
            x = rate * torch.tanh(x @ params["w"] + shift)
        x = x * x if x.sum() > 0 else x.sin()
        total = x.sum()
        for _ in range(3):
            total = total * total + 1 if total < 9 else total
        return {"total": total, "rows": (x, None)}

    def in_model(f):
        def model(w, x, rate):
            found = f({"w": w / 4}, x + 1, rate=rate)
            return found["total"] * found["rows"][0].cos()

        return model

    return in_model(ours), in_model(theirs)


def test_training_follows_each_change_in_one_graph():
    shift, w = torch.linspace(0, 1, 3, dtype=torch.float64), learning(3, 3)
    ours, theirs = recurrence(shift, length=150)
    ours, optimizer = whole(ours), torch.optim.SGD([w], 0.01)
    for step in range(6):
        x, rate = learning(2, 3), 0.5 + step / 10
        found = with_gradients(ours(w, x, rate), w, x)
        assert_close(found, with_gradients(theirs(w, x, rate), w, x))
        w.grad = found[1][0]
        optimizer.step()
        shift -= 0.3
    assert ours.counter.frame_count == 2  # the float is left open once it has changed
    assert ours.counter.op_count < 20


def test_new_lengths_need_no_new_graph():
    ours, theirs = recurrence(torch.ones(3, dtype=torch.float64))
    ours, w = whole(ours, dynamic=True), learning(3, 3)
    for length in (5, 2, 9):
        x = learning(length, 3)
        assert_close(with_gradients(ours(w, x, 0.5), w, x), with_gradients(theirs(w, x, 0.5), w, x))
    assert ours.counter.frame_count == 1


@pytest.mark.parametrize(
    "part", [slice(None, 10), slice(None, None, 2), slice(1, None)], ids=["most", "half", "rest"]
)
def test_a_result_whose_size_comes_of_the_arguments(part):
    f = pa.compile(lambda x: 2 * x[part])
    model = whole(lambda x: f(x) / f(x).shape[0], "eager", dynamic=True)
    for x in map(torch.randn, (4, 7, 30, 300)):
        assert_close(model(x), 2 * x[part] / len(x[part]))


def test_a_result_whose_size_is_rounded_to_a_multiple():
    f = pa.compile(lambda x: 2 * x[: x.shape[0] // 2 * 2])
    model = whole(lambda x: f(x).sum(), "eager", dynamic=True)
    assert [model(torch.ones(size)).item() for size in (16, 17)] == [32, 32]


def test_a_float_that_is_branched_on_read_or_returned():
    branched = pa.compile(lambda x, rate: x * rate if rate > 0 else (x, x))
    read = pa.compile(lambda x, rate: x[: int(rate) + 2])
    returned = pa.compile(lambda x, rate: (x + 1, 2 * rate))
    x = torch.arange(5.0)
    for f in (branched, read, returned):
        model = whole(lambda x, rate, f=f: f(x, rate), dynamic=True)
        for rate in (1.25, 1.5, 2.5, -1.5):
            assert_close(model(x, rate), f.__wrapped__(x, rate))
        assert f is not branched or model.counter.frame_count == 2
        torch.compiler.reset()


def test_each_call_has_its_own_residuals_and_its_own_program(monkeypatch):
    f = pa.compile(lambda x: pa.namespace(x).exp(SCALE * x) * x)
    model, x = whole(lambda x: f(x).sum()), learning(3)
    first = model(x)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    second = model(x)
    for y, scale in (first, 2), (second, 3), (first, 2):
        slope = torch.exp(scale * x) * (1 + scale * x)
        assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], slope)
    assert len(operators._ways_back) == 2
    del first, second, y
    gc.collect()
    assert not operators._ways_back


@pytest.mark.parametrize(
    "change, message",
    [
        ({"size": 1}, "shapes of its results"),
        ({"dtype": torch.float32}, "another structure, dtype or number"),
        ({"tag": 1}, "another structure, dtype or number"),
        ({"uses": True}, "a gradient passes where none did"),
        ({"shift": torch.ones(1, requires_grad=True)}, "requires grad"),
    ],
)
def test_a_change_that_the_graph_cannot_follow_raises(change, message):
    now = types.SimpleNamespace(size=2, dtype=torch.float64, tag=0, uses=False, shift=torch.ones(1))

    @pa.compile
    def f(x, y):
        z = (x * y if now.uses else x)[: now.size] + now.shift
        return pa.namespace(x).astype(z, now.dtype), now.tag

    model, x, y = whole(lambda x, y: f(x, y)[0].sum()), learning(3), learning(3)
    model(x, y).backward()
    assert x.grad.tolist() == [1, 1, 0] and y.grad is None
    vars(now).update(change)
    with pytest.raises(pa.TraceError, match=message):
        model(x, y)
    assert f(x.detach(), y.detach())[0].requires_grad == now.shift.requires_grad


def test_a_closed_over_tensor_gets_its_gradient_after_a_call_that_needed_none():
    x, w = torch.ones(2), torch.ones(2)
    f = pa.compile(lambda x: (x * w).sum())
    f(x)
    w.requires_grad_()
    with torch.no_grad():
        assert whole(lambda x: f(x))(x) == 2
    assert torch.autograd.grad(f(x), w)[0].tolist() == [1, 1]


def changers():
    """By name: a function that gives a factor, and one that changes it."""
    cell, table, items, tensor, array = (
        2.0,
        {"k": 2.0},
        [2.0],
        torch.full((2,), 2.0),
        np.full(1, 2.0),
    )
    view = tensor[:1]

    class Settings:
        shared = 2.0

    settings, module = Settings(), torch.nn.Module()
    settings.k = module.k = 2.0
    module.register_buffer("buffer", torch.tensor(2.0))
    hosted = tensor.numpy()

    def set_cell():
        nonlocal cell
        cell += 1

    def set_global():
        global SCALE
        SCALE += 1

    return {
        "global": (lambda: SCALE, set_global),
        "cell": (lambda: cell, set_cell),
        "attribute": (lambda: settings.k, lambda: setattr(settings, "k", settings.k + 1)),
        "class": (
            lambda: settings.shared,
            lambda: setattr(Settings, "shared", Settings.shared + 1),
        ),
        "module": (lambda: module.k, lambda: setattr(module, "k", module.k + 1)),
        "buffer": (lambda: module.buffer, lambda: setattr(module, "buffer", module.buffer + 1)),
        "hosted": (lambda: float(hosted[0]), lambda: tensor.add_(1)),
        "dict": (lambda: table["k"], lambda: table.update(k=table["k"] + 1)),
        "list": (lambda: items[-1], lambda: items.append(items[-1] + 1)),
        "tensor": (lambda: tensor, lambda: tensor.add_(1)),
        "view": (lambda: view, lambda: tensor.add_(1)),
        "ndarray": (lambda: float(array[0]), lambda: array.__iadd__(1)),
    }


@pytest.mark.parametrize("name", changers())
def test_the_caller_first_changes_what_it_reads(name, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    factor, change = changers()[name]
    f = pa.compile(lambda x: x * factor())
    model = torch.compile(lambda x: (change(), f(x + 1))[1], backend="aot_eager")
    assert [model(torch.zeros(2))[0].item() for _ in range(2)] == [3, 4]


@pytest.mark.parametrize("name", ["attribute", "tensor"])
def test_the_caller_changes_something_else_first_and_what_it_reads_afterwards(name):
    (factor, change), (_, unrelated) = changers()[name], changers()[name]
    f = pa.compile(lambda x: x * factor())
    model = whole(lambda x: (unrelated(), f(x + 1), change())[1])
    assert [model(torch.zeros(2))[0].item() for _ in range(2)] == [2, 3]


@pytest.mark.parametrize("name", ["attribute", "tensor"])
def test_the_caller_changes_what_a_rule_or_a_callback_reads(name):
    factor, change = changers()[name]
    passed = pa.op(lambda x: x + 0)
    passed.gradient(lambda dy, y, x: (dy * factor(),))
    ruled, x = pa.compile(lambda x: passed(x)), torch.ones(2, requires_grad=True)
    y = torch.compile(lambda x: (change(), ruled(x))[1], backend="aot_eager")(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [3, 3]
    calls_back = pa.compile(lambda x: pa.callback(lambda y: y * factor(), x, like=x))
    model = torch.compile(lambda x: (change(), calls_back(x))[1], backend="aot_eager")
    assert model(x.detach()).tolist() == [4, 4]


def test_a_write_that_shows_only_when_the_graph_runs_raises():
    norm, x = torch.nn.BatchNorm1d(1), torch.tensor([[1.0], [3.0]])
    f = pa.compile(lambda x: x * norm.running_mean)
    with pytest.raises(pa.TraceError, match="pass that array as an argument"):
        whole(lambda x: (norm(x), f(x)))(x)

    now, written = types.SimpleNamespace(k=torch.ones(1)), torch.ones(1)
    g = pa.compile(lambda x: x * now.k)
    model = whole(lambda x: (written.add_(1), g(x))[1])
    assert_close(model(x), x)
    now.k = written
    with pytest.raises(pa.TraceError, match="that the compiled caller changes"):
        model(x)


@pytest.mark.parametrize("array", [torch.tensor, np.float32], ids=["torch", "numpy"])
def test_the_caller_uses_an_outer_array_too_and_then_another_in_its_place(array):
    table, x = {"k": array([2.0])}, torch.ones(1)
    f = pa.compile(lambda x: x * pa.namespace(x).asarray(table["k"]))
    reads = whole(lambda x, y: f(x) + torch.as_tensor(y))
    assert [reads(x, y).item() for y in (table["k"], array([10.0]))] == [4, 12]
    writes = whole(lambda x: (f(x), torch.as_tensor(table["k"]).add_(1))[0])
    for k in (2.0, 5.0):
        table["k"] = array([k])
        assert (writes(x).item(), table["k"].item()) == (k, k + 1)


def test_an_object_whose_compiled_function_closes_over_it_is_freed():
    class Model:
        def __init__(self):
            self.w = torch.ones(2)
            self.f = pa.compile(lambda x: x * self.w)

    model = Model()
    assert whole(lambda x, f: f(x), "eager")(torch.ones(2), model.f).tolist() == [1, 1]
    model = weakref.ref(model)
    torch.compiler.reset()
    gc.collect()
    assert model() is None


Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Scaled:
    x: torch.Tensor
    by: float


@dataclasses.dataclass(slots=True)
class Slotted:
    x: torch.Tensor


def test_trees_and_ties():
    @pa.compile
    def f(pair, scaled, activation):
        assert pair.a is scaled.x
        y = activation(pair.a * pair.b[0].x) * scaled.by
        return Pair(Scaled(y, 1.0), [Slotted(y), pair.a])

    def model(x, y):
        found = f(Pair(x, [Slotted(y)]), Scaled(x, 3.0), functools.partial(pa.softmax, axis=0))
        return found.a.x * found.a.by * found.b[0].x * found.b[1]

    x, y = learning(3), learning(3)
    expected = (3 * torch.softmax(x * y, 0)) ** 2 * x
    assert_close(with_gradients(whole(model)(x, y), x, y), with_gradients(expected, x, y))


def test_a_tensor_and_its_detached_self_stay_apart():
    f, x = pa.compile(lambda a, b: a * b), learning(2)
    assert_close(with_gradients(whole(lambda x: f(x, x.detach()))(x), x), (x * x, (x,)))


def test_closures_of_one_code_are_told_apart():
    def times(factor):
        return lambda x: x * factor

    model, x = whole(lambda f, g, x: f(g, x), "eager"), torch.ones(1)
    apply = pa.compile(lambda g, x: g(x))
    assert [model(apply, g, x).item() for g in [times(2), times(3)]] == [2, 3]
    assert [model(pa.compile(lambda g, x, n=n: x * n), None, x).item() for n in (2, 3)] == [2, 3]


def test_a_modules_compiled_method():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.gain = torch.nn.Linear(3, 3), 2.0
            self.unused = torch.nn.Parameter(torch.ones(1))

        @pa.compile
        def energy(self, x):
            return self.gain * pa.relu(x @ self.linear.weight.mT + self.linear.bias)

        def forward(self, x):
            return self.energy(self.energy(x))

    layer, x = Layer(), torch.randn(4, 3)
    model, parameters = whole(layer.forward.__func__), [*layer.linear.parameters()]
    for layer.gain in (2.0, 3.0):
        once = layer.gain * layer.linear(x).relu()
        expected = with_gradients(layer.gain * layer.linear(once).relu(), *parameters)
        assert_close(with_gradients(model(layer, x), *parameters), expected)
        layer.linear.bias = parameters[1] = torch.nn.Parameter(torch.ones(3))
    model(layer, x).sum().backward()
    assert layer.unused.grad is None


def test_results_with_no_gradient_or_no_use():
    @pa.compile
    def f(x):
        xp = pa.namespace(x)
        return x * x, xp.sqrt(x), pa.stop_gradient(x), xp.argmax(x)

    def model(x):
        square, _, constant, index = f(x)
        return square, constant, index

    square, constant, index = whole(model)(x := torch.tensor([0.0, 4.0], requires_grad=True))
    assert not constant.requires_grad and index == 1
    assert torch.autograd.grad(square.sum(), x)[0].tolist() == [0, 8]


def test_a_callback_and_a_rule_that_needs_real_tensors():
    cube = pa.op(lambda x: pa.callback(lambda x: x.numpy() ** 3, x, like=x))
    cube.gradient(lambda dy, y, x: (dy * 3 * float(x[0]) ** 2,))
    f, x = pa.compile(lambda x: 2 * cube(x)), learning(1)
    assert_close(with_gradients(whole(lambda x: f(x))(x), x), with_gradients(2 * x**3, x))


def test_under_checkpoint_and_no_grad():
    f, x = pa.compile(lambda x: pa.softmax(x * x, axis=0)[0] + torch.is_grad_enabled()), learning(3)

    def model(x):
        with torch.no_grad():
            fixed = f(x)
        return fixed * checkpoint(lambda x: f(x), x, use_reentrant=False)

    y = torch.softmax(x * x, 0)[0]
    assert_close(with_gradients(whole(model)(x), x), with_gradients(y.detach() * (y + 1), x))


def test_portarrs_own_gradient_and_batch_of_it():
    f = pa.compile(
        lambda x: pa.while_loop(lambda y: y < 1e9, lambda y: y * y, x.sum(), max_steps=2)
    )
    gradient, batch, x = pa.value_and_grad(f), pa.vmap(f), torch.tensor([1.0, 2.0])
    expected = (81, [108, 108]), [1, 16]
    assert_close(whole(lambda x: (gradient(x), batch(x)))(x), expected)
    inside = torch.compile(lambda x: (pa.value_and_grad(f)(x), pa.vmap(f)(x)), backend="eager")
    assert_close(inside(x), expected)


def test_portarrs_own_gradient_is_in_torchs_graph_only_inside_another():
    gradient = pa.value_and_grad(pa.compile(lambda x: (x * x * x).sum()))
    model, x = whole(lambda x: (gradient(x)[1] * x).sum()), torch.tensor([2.0], requires_grad=True)
    assert torch.autograd.grad(model(x), x)[0] == 12
    with pytest.raises(pa.TraceError, match="a gradient passes where none did"):
        pa.value_and_grad(model)(x)
    torch.compiler.reset()
    assert pa.value_and_grad(model)(x)[1] == 36


def test_watchers_reach_into_the_graph():
    @pa.compile
    def norm(x):
        xp = pa.namespace(x)
        return xp.sqrt(xp.sum(x * x * x))

    model = whole(lambda x: norm(x))
    with pa.record() as taken:
        assert model(torch.ones(4)) == 2
    assert [route.op for route in taken].count("norm") == 1
    with pa.trap_nans(), pytest.raises(pa.NanError, match="sqrt"):
        model(-torch.ones(4))
    with pa.trap_nans(), pytest.raises(pa.NanError, match="gradient"):
        model(torch.zeros(4, requires_grad=True)).backward()
    assert model(-torch.ones(4)).isnan()


def breakers():
    """By a word of the reason: a caller, its argument, and its result."""
    w, seen = torch.full((2,), 3.0, requires_grad=True), []
    state = optim.setup(optim.SGD(0.5), torch.ones(2))
    closes, square = pa.compile(lambda x: x * w), pa.compile(lambda x: x @ x)
    logs = pa.compile(lambda x: (pa.callback(lambda y: seen.append(y), x), x + 1)[1])
    writes = pa.compile(lambda x, i: pa.scatter(x, i, x[:1] * 5, axis=0, inplace=True))
    steps = pa.compile(lambda state, x: optim.update(state, x, x + 0, inplace=True))
    apply = pa.compile(lambda g, x: g(x))
    first = pa.compile(lambda queue: queue[0] + 1)

    def cast(x):
        with torch.autocast("cpu"):
            return square(x[:, None] * x)[0].itemsize * x

    return {
        "requires grad": (lambda x: closes(x), [3, 3]),
        "effect": (lambda x: logs(x), [2, 2]),
        "in place": (lambda x: (writes(x, torch.tensor([1])), x)[1], [1, 5]),
        "take apart": (lambda x: (steps(state, x), x)[1], [0.5, 0.5]),
        "deque": (lambda x: first(collections.deque([x])), [2, 2]),
        "caller makes": (lambda x: apply(lambda y: y + len(seen) + 1, x), [2, 2]),
        "autocast": (cast, [2, 2]),
        "torch.func": (lambda x: torch.func.grad(lambda x: square(x))(x), [2, 2]),
    }


@pytest.mark.parametrize("reason", breakers())
def test_what_cannot_be_in_a_graph_runs_between_two_and_says_why(reason):
    model, expected = breakers()[reason]
    with pytest.raises(Unsupported, match=f"between graphs, as .*{reason}"):
        whole(model)(torch.ones(2))
    assert torch.compile(model, backend="aot_eager")(torch.ones(2)).tolist() == expected


def test_an_error_in_it_comes_as_itself():
    f = pa.compile(lambda x: x if x.sum() > 0 else -x)
    with pytest.raises(pa.TraceError, match="cond"):
        torch.compile(lambda x: f(x), backend="eager")(torch.ones(2))


def test_it_breaks_the_graph_if_dynamo_cannot_be_asked(monkeypatch):
    f, x = pa.compile(lambda x: x[::-1]), torch.arange(2.0)
    monkeypatch.delattr(torch._dynamo.variables, "NewGlobalVariable")
    with pytest.raises(Unsupported, match="cannot ask this torch"):
        whole(lambda x: f(x))(x)
    assert torch.compile(lambda x: f(x), backend="eager")(x).tolist() == [1, 0]

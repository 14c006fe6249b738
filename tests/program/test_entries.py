"""A generated entry takes only the calls that its program serves, and does without the walk."""

import collections
import dataclasses
import functools
import gc
import math
import random
import sys
import weakref
from importlib import import_module

import numpy as np
import pytest
import torch

import portarr as pa
from portarr import optim
from portarr.compiler import signature
from portarr_conformance import assert_close

Pair = collections.namedtuple("Pair", "first second")
DEVICES = ["numpy", "torch:cpu", "jax:cpu:0", "mlx"]


@dataclasses.dataclass
class Box:
    first: object
    second: object


def described(tree):
    """All that a function can learn of a tree, with the result of some arithmetic."""
    arrays = pa.leaves(tree, ties=False)
    tied = [[x is y for x in arrays] for y in arrays]
    paths = pa.fmap_with_path(lambda path, x: f"{path} {len(x)}", tree, ties=False)
    return [x * (n + 2) for n, x in enumerate(arrays)], repr((tied, paths))


def random_tree(chance, arrays, depth=2):
    if not depth or chance.random() < 0.2:
        return chance.choice([*arrays, *arrays, None, 1, True, "1"])
    a, b = (random_tree(chance, arrays, depth - 1) for _ in range(2))
    b = a if chance.random() < 0.2 else b
    forms = [a, b], (a, b), [a], Pair(a, b), Box(a, b), {"a": a, "b": b}, {"b": a, "a": b}
    return chance.choice([*forms, collections.OrderedDict(a=a, b=b)])


@pytest.mark.parametrize("device", DEVICES[:2])
def test_calls_that_differ_a_little_get_the_plain_functions_results(device):
    hosts = [np.float32([1, 2]), np.float32([3, 4]), np.float32([5]), np.float64([6, 7])]
    arrays, chance = pa.to_device(hosts, device), random.Random(0)
    for _ in range(12):
        compiled = pa.compile(described)
        trees = [[arrays[0], random_tree(chance, arrays, chance.choice([1, 2]))] for _ in range(5)]
        for tree in [*trees, *chance.choices(trees, k=10)]:
            (found, seen), (expected, wanted) = compiled(tree), described(tree)
            assert seen == wanted
            assert_close(found, expected, check_dtype=True)


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_training_step_walks_no_tree_and_makes_few_calls(device, monkeypatch):
    @pa.compile
    def step(state, params, x):
        loss, grads = pa.value_and_grad(lambda p: pa.namespace(x).sum(x * p["w"] + p["b"]))(params)
        return loss, *optim.update(state, params, grads, inplace=True)

    params, x = pa.to_device(({k: np.ones(3, "f4") for k in "wb"}, np.ones(3, "f4")), device)
    state, calls = optim.setup(optim.Adam(0.125), params), []
    for _ in range(3):
        _, state, params = step(state, params, x)
    monkeypatch.setattr(signature, "walk", None)
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code) if event == "call" else None)
    try:
        _, state, params = step(state, params, x)
    finally:
        sys.setprofile(None)
    assert len(calls) < (400 if device == "mlx" else 150)  # MLX's small programs are plans
    assert_close(params, {"w": [0.5] * 3, "b": [0.5] * 3})


def by_backward(f):
    return lambda w, *rest: torch.autograd.grad(f(w := w.detach().requires_grad_(), *rest), w)[0]


OUTER_GRADIENTS = {
    "numpy": lambda f: lambda *args: pa.value_and_grad(functools.partial(f))(*args)[1],
    "torch:cpu": by_backward,
    "jax:cpu:0": lambda f: import_module("jax").grad(f),
    "mlx": lambda f: import_module("mlx.core").grad(functools.partial(f)),
}


@pytest.mark.parametrize("device", DEVICES)
def test_a_warm_call_under_an_outer_gradient_walks_no_tree_and_sees_changes(device, monkeypatch):
    options = {"power": 2}
    loss = pa.compile(lambda w, x, k: k * pa.namespace(w, x).sum(w ** options["power"] * x))
    gradient, rng = OUTER_GRADIENTS[device](loss), np.random.default_rng(0)

    def check(size, k):
        w, x = hosts = [*rng.normal(size=(2, size)).astype("f4")]
        arrays, n = pa.to_device(hosts, device), options["power"]
        assert_close(gradient(*arrays, k), k * n * w ** (n - 1) * x)
        assert_close(loss(*arrays, k), k * np.sum(w**n * x), atol=1e-5)

    for size in (3, 5):
        check(size, 1.0)
    with monkeypatch.context() as patch:
        patch.setattr(signature, "walk", None)
        for size, k in (3, 2.0), (5, -1.5), (3, 0.5):
            check(size, k)
    options["power"] = 3
    check(3, 2.0)


def test_a_warm_call_under_autograd_sees_two_views_of_one_memory():
    loss, w = pa.compile(lambda a, b: pa.namespace(a).sum(a * a * b)), torch.tensor([1.0, 2.0])
    for other in (w + 0, w + 0, w):
        a, b = w.detach().requires_grad_(), other.detach().requires_grad_()
        assert_close(torch.autograd.grad(loss(a, b), (a, b)), ([2, 8], [1, 4]))


@pytest.mark.parametrize("device", DEVICES[:3])
def test_the_entry_of_a_followed_call_keeps_no_array_alive(device):
    gradient = OUTER_GRADIENTS[device](pa.compile(lambda w, x: pa.namespace(w, x).sum(w * x)))
    arrays = pa.to_device([np.ones(3, "f4"), np.ones(3, "f4")], device, copy=True)
    gradient(*arrays)
    references, arrays = [*map(weakref.ref, arrays)], None
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_keys_and_names_stay_text():
    keys = ["'); raise SystemExit('", '"""', "\n", "{0}", "v1", "c2", ("a", 1), 1.5]
    compiled = pa.compile(lambda tree, **more: {k: 2 * x for k, x in (tree | more).items()})
    for _ in range(3):
        found = compiled({key: np.ones(1) for key in keys}, **{"); 1 / 0 #": np.ones(1)})
        assert [*found] == [*keys, "); 1 / 0 #"] and all(x == 2 for x in found.values())


def test_keys_that_are_equal_but_of_other_types_are_told_apart():
    compiled = pa.compile(lambda tree: {key: x + 1 for key, x in tree.items()})
    for key in (1, 1, True, 1.0, 1, 0.0, -0.0, (1,), (True,)):
        assert repr([*compiled({key: np.ones(1)})]) == repr([key])


@pytest.mark.parametrize("device", DEVICES[:2])
def test_arrays_that_become_one_are_seen_to(device):
    compiled = pa.compile(lambda a, b: a + 1 if a is b else a - b)
    x, y = pa.to_device([np.float32([5]), np.float32([3])], device)
    for a, b, expected in 2 * [(x, y, 2), (x, y, 2), (x, x, 6), (x, x, 6)]:
        assert_close(compiled(a, b), [expected])


def test_a_class_that_is_registered_later_is_taken_apart_anew():
    class Scaled:
        def __init__(self, x):
            self.x = x

    compiled = pa.compile(lambda node: node.x + 1)
    for _ in range(2):
        assert compiled(Scaled(np.ones(1))) == 2
    pa.register_node(Scaled, lambda node: ([node.x], None), lambda _, xs: Scaled(10 * xs[0]))
    assert compiled(Scaled(np.ones(1))) == 11


@pytest.mark.parametrize("closed_over", [False, True])
def test_torch_follows_a_call_that_was_warmed_without_gradients(closed_over):
    w, x = torch.nn.Parameter(torch.ones(2)), torch.tensor([2.0, 3.0])
    product = pa.compile(lambda x: x * w) if closed_over else pa.compile(lambda w, x: x * w)
    product = product if closed_over else functools.partial(product, w)
    with torch.no_grad():
        for _ in range(3):
            assert not product(x).requires_grad
    product(x).sum().backward()
    assert w.grad.tolist() == [2, 3]


def test_torchs_modes_reach_a_warm_call():
    compiled, x = pa.compile(lambda x: x @ x), torch.eye(2)
    for _ in range(3):
        assert compiled(x).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(x).dtype == torch.bfloat16
    assert torch.func.jvp(compiled, (x,), (x,))[1].tolist() == [[2, 0], [0, 2]]
    assert compiled(x.to("meta")).is_meta


def test_a_rule_that_reads_its_step_count_is_compiled_once(monkeypatch):
    from portarr_ext.host.llvm import jit

    @dataclasses.dataclass(frozen=True)
    class Slowing(optim.Rule):
        def apply(self, xp, state, x, dx, t):
            return state, dx / math.sqrt(t + 1)

    x, dx = np.zeros(50), np.ones(50)
    state, x = optim.update(optim.setup(Slowing(), x), x, dx)
    monkeypatch.setattr(jit, "compiled", None)
    with pa.strict():
        for _ in range(5):
            state, x = optim.update(state, x, dx)
    assert_close(x, np.full(50, -sum(t**-0.5 for t in range(2, 8))))


@pytest.mark.parametrize("compiler", [pa.compile, lambda f: pa.fuse(lambda xp, *args: f(*args))])
def test_an_error_that_was_caught_for_one_number_is_not_repeated_for_others(compiler):
    def scaled(x, divisor):
        try:
            return x * (1 / divisor)
        except ZeroDivisionError:
            return x * 0

    compiled = compiler(scaled)
    assert [compiled(np.ones(1), divisor)[0] for divisor in (0.0, 2.0, 0.0, 4.0)] == [
        0,
        0.5,
        0,
        0.25,
    ]


def test_one_error_does_not_keep_a_fused_function_from_its_kernel():
    scaled = pa.fuse(lambda xp, x, divisor: x * (1 / divisor))
    with pytest.raises(ZeroDivisionError):
        scaled(np.ones(1), 0.0)
    with pa.strict():
        assert scaled(np.ones(1), 4.0) == 0.25


def test_a_function_that_cannot_be_fused_keeps_no_array_alive():
    flipped, x = pa.fuse(lambda xp, x: x[::-1] * 2), np.ones(3)
    reference = weakref.ref(x)
    (lambda x: flipped(x))(x)
    del x
    gc.collect()
    assert reference() is None


def test_a_warm_step_refuses_parameters_that_have_come_to_overlap():
    step = pa.compile(functools.partial(optim.update, inplace=True))
    params, grads, memory = [np.ones(3), np.ones(3)], [np.ones(3), np.ones(3)], np.ones(4)
    state = optim.setup(optim.SGD(), params)
    for _ in range(2):
        state, params = step(state, params, grads)
    with pytest.raises(pa.TieError, match="overlap"):
        step(state, [memory[:3], memory[1:]], grads)
    assert memory.tolist() == [1] * 4

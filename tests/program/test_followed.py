"""A compiled function under its caller's autodiff or batch, against torch on the plain function."""

import functools
import itertools

import jax
import mlx.core as mx
import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import portarr as pa
from portarr.program.program import Program
from portarr_conformance import assert_close

W, X = (np.random.default_rng(0).normal(size=size) for size in [(3, 3), (2, 3)])
SHIFT = np.linspace(0, 1, 3)
DEVICES = ["numpy", "torch:cpu", "jax:cpu:0", "mlx"]


def energy_on(device, dtype="float32"):
    """A function with a scan, a branch, a maximum and an array from outside."""
    shift = pa.to_device(SHIFT, device, dtype=dtype)

    def energy(w, x):
        xp = pa.namespace(w, x)
        x, _ = pa.scan(lambda x, _: (xp.tanh(x @ w.mT + xp.asarray(shift)), None), x, length=4)
        x = pa.cond(xp.sum(x) > 0, lambda: x * x, lambda: xp.sin(x))
        return xp.sum(x) + xp.max(x * 3 + x * x)

    return energy


PLAIN = energy_on("torch:cpu", "float64")


def called(f):
    """A plain function that calls `f`, so that a transformation is not compiled with it."""
    return functools.partial(f)


def tensors(*arrays):
    return [torch.tensor(x, requires_grad=True) for x in arrays]


def slope(x=X):
    return torch.func.grad(PLAIN)(torch.tensor(W), torch.tensor(x))


def curvature():
    return torch.func.grad(lambda w: (torch.func.grad(PLAIN)(w, torch.tensor(X)) ** 2).sum())(
        torch.tensor(W)
    )


@pytest.mark.parametrize("device", DEVICES)
def test_gradients_batches_and_second_derivatives(device):
    f, (w, x) = pa.compile(energy_on(device)), pa.to_device((W, X), device, dtype="float32")
    xp = pa.namespace(w)

    def gradient(w, x):
        return pa.value_and_grad(called(f))(w, x)[1]

    for _ in range(2):
        assert_close(gradient(w, x), slope(), rtol=1e-4)
    each = pa.vmap(gradient, (None, 0))(w, xp.stack([x, -x]))
    assert_close(each, torch.stack([slope(), slope(-X)]), rtol=1e-4)
    total = pa.value_and_grad(lambda w: (gradient(w, x) ** 2).sum())
    assert_close(total(w)[1], curvature(), rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_warm_gradient_and_batch_replay_no_program(device, monkeypatch):
    f, (w, x) = pa.compile(energy_on(device)), pa.to_device((W, X), device, dtype="float32")
    for _ in range(2):
        assert_close(pa.value_and_grad(called(f))(w, x)[1], slope(), rtol=1e-4)
        assert_close(
            pa.vmap(called(f), (None, 0))(w, x[None]), [PLAIN(*tensors(W, X)).item()], rtol=1e-5
        )
        monkeypatch.setattr(Program, "__call__", None)


def test_torch_keeps_each_calls_residuals_and_its_own_checks():
    f, (w, x) = pa.compile(PLAIN), tensors(W, X)
    first, second = f(w, x), f(w, -x)
    assert type(first.grad_fn).__name__ == "_CompiledBackward"
    for _ in range(2):
        assert_close(torch.autograd.grad(first, w, retain_graph=True)[0], slope())
    assert_close(torch.autograd.grad(second, w)[0], slope(-X))
    with pytest.raises(RuntimeError, match="a second time"):
        second.backward()
    with torch.no_grad():
        w += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        first.backward()


def test_torchs_higher_derivatives():
    f, (w, x) = pa.compile(PLAIN), tensors(W, X)
    (dw,) = torch.autograd.grad(f(w, x), w, create_graph=True)
    assert_close(torch.autograd.grad((dw**2).sum(), w)[0], curvature())
    assert torch.autograd.gradcheck(f, (w, x), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, (w, x))
    assert_close(torch.func.grad(f)(w.detach(), x.detach()), slope())


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_result_that_is_not_used_gives_no_nan_and_a_constant_one_can_be_read(device):
    @pa.compile
    def f(x):
        xp = pa.namespace(x)
        return xp.sum(x * x), xp.sum(xp.sqrt(x)), pa.stop_gradient(xp.sum(x))

    x = pa.to_device(np.float32([0, 4]), device)
    for chosen, expected in 2 * [(0, [0, 8]), (0, [0, 8]), (1, [np.inf, 0.25])]:
        found = pa.value_and_grad(lambda x, n=chosen: (ys := f(x))[n] + float(ys[2]))(x)[1]
        assert_close(found, expected)


def test_a_tensor_that_is_not_used_gets_no_gradient():
    w, x = tensors(W, X)
    pa.compile(lambda w, x: (2 * w).sum())(w, x).backward()
    assert x.grad is None and (w.grad == 2).all()


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("reads_values", [False, True])
def test_a_users_rule_is_seen_to_change_and_may_need_real_arrays(device, reads_values):
    factor = 2.0
    passed = pa.op(lambda x: x + 0)
    passed.gradient(lambda dy, y, x: (dy * factor * (float(x[0]) if reads_values else 1),))
    f, x = pa.compile(lambda x: passed(x).sum()), pa.to_device(np.float32([1]), device)
    for factor in (2.0, 2.0, 3.0):
        assert_close(pa.value_and_grad(called(f))(x)[1], [factor])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("max_steps", [None, 9])
def test_a_while_loop(device, max_steps):
    @pa.compile
    def doubled(x):
        return pa.while_loop(lambda y: y < 10, lambda y: y * x, x, max_steps=max_steps)

    x = pa.to_device(np.array(2, np.float32), device)
    if device.startswith("jax") and max_steps is None:
        with pytest.raises(ValueError, match="while_loop"):
            pa.value_and_grad(doubled)(x)
    else:
        assert_close(pa.value_and_grad(doubled)(x), (16, 32))


def test_jax_and_mlx_differentiate_it_themselves():
    on_jax, on_mlx = (pa.compile(energy_on(device)) for device in DEVICES[2:])
    found = (
        jax.grad(on_jax)(*map(jax.numpy.float32, (W, X))),
        mx.grad(on_mlx)(*map(mx.array, (W, X))),
    )
    assert_close(found, (slope(), slope()), rtol=1e-4)


def looping_on(device):
    energy = energy_on(device)

    @pa.compile
    def f(w, x):
        return pa.while_loop(lambda y: y < 100, lambda y: y * y, energy(w, x), max_steps=3)

    return f


def looped(w, x):
    """What `looping_on` computes, in float64."""
    y = PLAIN(w, x)
    for _ in range(3):
        y = y * y if y < 100 else y
    return y


def exported(f, *args, **options):
    class Module(torch.nn.Module):
        def forward(self, w, x):
            return f(w, x)

    return torch.export.export(Module().eval(), args, **options)


def in_onnx_runtime(f, *args):
    model = torch.onnx.export(exported(f, *args), verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda w, x: session.run(None, {"w": w.numpy(), "x": x.numpy()})[0]


CALLERS = {
    "torch.func.grad": lambda f, *_: lambda *args: torch.func.grad_and_value(f)(*args)[1],
    "torch.vmap": lambda f, *_: lambda w, x: torch.vmap(f, (None, 0))(w, x[None])[0],
    "torch.export": lambda f, *args: exported(f, *args, strict=False).module(),
    "torch.export, strict": lambda f, *args: exported(f, *args, strict=True).module(),
    "torch.onnx": in_onnx_runtime,
    "mlx.compile": lambda f, *_: mx.compile(lambda w, x: f(w, x)),
    "mlx.vmap": lambda f, *_: lambda w, x: mx.vmap(lambda x: f(w, x))(x[None])[0],
    "jax.export": lambda f, *args: jax.export.export(jax.jit(f))(*args).call,
}
# These take different branches, and different numbers of steps.
WEIGHTS = W, -2 * W.T


@pytest.mark.parametrize("caller", CALLERS)
def test_its_first_call_may_be_under_the_callers_compiler(caller):
    device = caller.partition(".")[0]
    f, (ws, x) = looping_on(device), pa.to_device((WEIGHTS, X), device, dtype="float32")
    theirs, expected = (
        CALLERS[caller](f, ws[0], x),
        [looped(*tensors(w, X)).item() for w in WEIGHTS],
    )
    assert_close([theirs(w, x) for w in ws], expected, rtol=1e-4)
    assert_close(f(ws[0], x), expected[0], rtol=1e-4)


def sharded(f, w, x):
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((2,), ("data",), explicit, devices=jax.devices()[:2])
    w = jax.device_put(w, jax.NamedSharding(mesh, jax.P()))
    x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    return pa.compile(pa.value_and_grad(f))(w, x)[1]


GRADIENTS = {
    "torch.vmap": lambda f, w, x: torch.vmap(torch.func.grad(f), (None, 0))(w, x[None])[0],
    "mlx.compile": lambda f, *args: mx.compile(mx.grad(f))(*args),
    "jax.grad": lambda f, *args: jax.grad(f)(*args),
    "jax.export": lambda f, *args: jax.export.export(jax.jit(jax.grad(f)))(*args).call(*args),
    "jax.make_mesh": sharded,
}


@pytest.mark.parametrize("caller", GRADIENTS)
def test_its_first_call_may_be_for_a_gradient_under_the_callers_compiler(caller):
    device = caller.partition(".")[0]
    f = looping_on("numpy")  # whose outer array goes with any device
    found = GRADIENTS[caller](f, *pa.to_device((W, X), device, dtype="float32"))
    assert_close(found, torch.func.grad(looped)(torch.tensor(W), torch.tensor(X)), rtol=1e-3)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_only_torchs_operators_and_fixed_shapes(strict):
    f, args = pa.compile(lambda w, x: (x @ w)[::-1]), (torch.tensor(W), torch.tensor(X))
    calls = [x for x in exported(f, *args, strict=strict).graph.nodes if x.op == "call_function"]
    assert {node.target.namespace for node in calls} == {"aten"}
    with pytest.raises(Exception, match="specialized it to be a constant"):
        exported(f, *args, strict=strict, dynamic_shapes=(None, {0: torch.export.Dim("n")}))


def test_a_branch_that_is_only_selected_away_gives_no_nan():
    f = pa.compile(lambda x: pa.cond(x > 0, lambda: pa.namespace(x).sqrt(x), lambda: 3 * x))
    assert torch.vmap(torch.func.grad(f))(torch.tensor([4.0, -1.0])).tolist() == [0.25, 3]


def test_a_gradient_over_a_batch_that_is_sharded_along_an_explicit_axis():
    mesh = jax.make_mesh(
        (2,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2]
    )
    w = jax.device_put(np.float32(W), jax.NamedSharding(mesh, jax.P()))
    x = jax.device_put(np.float32(X), jax.NamedSharding(mesh, jax.P("data")))
    gradient = pa.compile(pa.value_and_grad(lambda w, x: (pa.namespace(x).tanh(x @ w)).sum()))
    for _ in range(2):
        dw = gradient(w, x)[1]
        assert_close(dw, X.T @ (1 - np.tanh(X @ W) ** 2), rtol=1e-4)
        assert dw.sharding.mesh == mesh


def test_a_callback_that_logs_needs_one_capture(counted):
    seen = []
    f = counted(lambda x: pa.callback(lambda y: seen.append(y), x + 1))
    for n in range(3):
        f(np.full(1, float(n)))
    assert seen == [1, 2, 3] and len(f.captures) == 1


def test_a_callback_refuses_to_be_traced_away():
    with pytest.raises(pa.TraceError, match="needs values"):
        mx.compile(lambda x: (pa.callback(print, x), x)[1])(mx.ones(1))
    with pytest.raises(pa.TraceError, match="needs values"):
        torch.vmap(lambda x: (pa.callback(print, x), x)[1])(torch.ones(1))


def test_torch_can_checkpoint_it_and_write_to_its_results():
    def both(x):
        xp = pa.namespace(x)
        return xp.reshape(xp.exp(x * 2), (2, 1)), xp.tanh(x * 3), xp.floor(x)

    def gradient(f):
        (x,), run = tensors(X[0, :2]), functools.partial(checkpoint, f, use_reentrant=False)
        (y := f(x)[0]).add_(1)
        f(x)[2].sum().backward()
        (run(x)[1].sum() + run(2 * x)[0].sum() + y.sum()).backward()
        return x.grad

    assert_close(gradient(pa.compile(both)), gradient(lambda x: [y + 0 for y in both(x)]))


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_rule_that_ignores_the_results_gradient(device):
    penalty = pa.op(lambda x: (x * x).sum())
    penalty.gradient(lambda dy, y, x: (2 * x,))
    f = pa.compile(lambda x: penalty(x))
    assert_close(pa.value_and_grad(called(f))(pa.to_device(np.float32([3]), device))[1], [6])


def test_mlx_and_jax_give_no_nan_from_steps_that_are_not_taken():
    @pa.compile
    def f(x):
        return pa.while_loop(lambda y: y > 0, lambda y: pa.namespace(y).sqrt(y) - 2, x, max_steps=3)

    xs, expected = np.float32([1, 16, -1]), [0.5, 0.125 * 0.5 / 2**0.5, 1]
    assert_close(mx.vmap(mx.grad(f))(mx.array(xs)), expected)
    assert_close(mx.grad(lambda x: mx.vmap(f)(x).sum())(mx.array(xs)), expected)
    assert_close(jax.grad(lambda x: jax.vmap(f)(x).sum())(jax.numpy.asarray(xs)), expected)


def test_a_callback_with_no_array_is_not_traced_away_either():
    branching = pa.compile(lambda x: pa.cond(x > 0, lambda: None, lambda: pa.callback(print)))
    with pytest.raises(pa.TraceError, match="needs values"):
        torch.vmap(lambda x: (branching(x), x)[1])(torch.ones(2))
    with pytest.raises(pa.TraceError, match="needs values"):
        mx.compile(pa.compile(lambda x: (pa.callback(print), x)[1]))(mx.ones(1))


def test_an_effect_in_a_loops_test_happens_once_under_vmap():
    seen = []

    def small(x):
        pa.callback(lambda y: seen.append(float(y)), x)
        return x < 2

    pa.vmap(lambda x: pa.while_loop(small, lambda x: x + 1, x))(np.zeros(1))
    assert seen == [0, 1, 2]


def test_remat_gives_new_arrays_and_refuses_a_change_to_its_arguments():
    def counting(state, x):
        state["calls"] += 1
        return x

    x = np.ones(2)
    results = pa.remat(lambda x: (x * 2, x * 2, pa.namespace(x).asarray(x, copy=True)))(x)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *results], 2))
    with pytest.raises(pa.TraceError, match="changed an argument"):
        pa.remat(counting)({"calls": 0}, x)


def test_two_parameters_on_one_memory_each_get_their_gradient():
    first = torch.nn.Parameter(torch.ones(2))
    second = torch.nn.Parameter(first.data)
    pa.compile(lambda a, b: (2 * a + 3 * b).sum())(first, second).backward()
    assert (first.grad.tolist(), second.grad.tolist()) == ([2, 2], [3, 3])

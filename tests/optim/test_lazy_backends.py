"""Steps on JAX and MLX: their jits, their autodiff, and `as_optax`."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import optax
import pytest

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_conformance import oracles_optim as oracles


@pytest.mark.parametrize("device", [None, "jax:cpu:1"])
@pytest.mark.parametrize("rule", [optim.SGD(0.1), optim.NAdam(optim.Cosine(0.1, 5))])
def test_jitted_update_compiles_once_and_hands_back_a_usable_state(rule, device, tmp_path):
    def fresh():
        w, b = jnp.ones(2), jnp.zeros(1)
        params = {"w": w, "tied": w, "b": b}
        params = params if device is None else pa.to_device(params, device)
        return optim.setup(rule, params), params

    grads = {"w": jnp.ones(2), "tied": jnp.ones(2), "b": None}
    grads = grads if device is None else pa.to_device(grads, device)
    step, jitted, plain = jax.jit(lambda *args: optim.update(*args)), fresh(), fresh()
    for _ in range(3):
        jitted, plain = step(*jitted, grads), optim.update(*plain, grads)
    assert step._cache_size() == 1
    assert [leaf["step"] for leaf in jitted[0].leaves.values()] == [3, 0]
    pa.save(tmp_path / "state", jitted[0])
    loaded = pa.load(tmp_path / "state", like=fresh()[0])
    assert_close(optim.update(loaded, jitted[1], grads), optim.update(*plain, grads))


def test_a_state_from_another_backend_is_a_pytree_too():
    x = np.ones(2, np.float32)
    run = pa.to_device((optim.setup(optim.Momentum(1.0, 0.5), x), x), "jax")
    (_, result), _ = jax.lax.scan(lambda run, dx: (optim.update(*run, dx), None), run, jnp.eye(2))
    assert_close(result, [-0.5, 0])


def tied_loss(params):
    return ((params[0] + params[1]) ** 2).sum()


@pytest.mark.parametrize(
    ("w", "grad"),
    [
        (jnp.ones(1), jax.grad(tied_loss)),
        (jnp.ones(1), jax.jit(jax.grad(tied_loss))),
        (mx.ones(1), mx.grad(tied_loss)),
    ],
)
def test_native_tied_gradients_give_the_right_step_or_raise(w, grad):
    state, grads = optim.setup(optim.SGD(0.125), [w, w]), grad([w, w])
    if grads[0] is grads[1]:
        with pytest.raises(pa.TieError):
            optim.update(state, [w, w], grads)
    options = {"tied_grads": "sum"} if grads[0] is grads[1] else {}
    assert_close(optim.update(state, [w, w], grads, **options)[1], [[0], [0]])


def test_jax_donates_only_in_place():
    x = jnp.ones(4)
    state = optim.setup(optim.Adam(), x)
    optim.update(state, x, 2 * x)
    assert not x.is_deleted()
    optim.update(state, x, 2 * x, inplace=True)
    assert x.is_deleted()


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f])
def test_as_optax_fits_in_optax_chains(wrap):
    def run(adam):
        transform = optax.chain(optax.clip(0.5), adam)
        params = {"w": jnp.array([1.0, -2.0]), "more": (jnp.array(1e4), None)}
        state, update = transform.init(params), wrap(transform.update)
        for _ in range(4):
            updates, state = update(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return updates, params

    ours = run(optim.as_optax(optim.AdamW(0.1, weight_decay=1e-6)))
    assert_close(ours, run(optax.adamw(0.1, weight_decay=1e-6)), rtol=2e-5)


def test_as_optax_needs_parameters_only_for_a_rule_that_reads_them():
    x = jnp.ones(2)
    adam, adamw = optim.as_optax(optim.Adam(0.1)), optim.as_optax(optim.AdamW())
    assert isinstance(adam, optax.GradientTransformation)
    assert_close(jax.jit(adam.update)(x, adam.init(x))[0], [-0.1, -0.1])
    with pytest.raises(pa.ArgumentError, match="needs the parameters"):
        adamw.update(x, adamw.init(x))


def test_as_optax_may_be_given_none_of_the_parameters():
    x, transform = jnp.ones(2), optax.masked(optim.as_optax(optim.Adam()), False)
    assert_close(transform.update(x, transform.init(x), x)[0], x)


@pytest.mark.parametrize("wrap", [lambda f: f, pa.compile])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_step_count_does_not_freeze_inside_mx_compile(wrap, inplace):
    x = mx.ones(2)
    state = optim.setup(optim.Adam(0.5), x)
    step = wrap(lambda state, x, dx: optim.update(state, x, dx, inplace=inplace))
    for t in (0, 1):  # before and after it has run outside
        with pytest.raises(
            pa.TraceError, match=r"test_lazy_backends.*mx\.compile.*portarr\.compile"
        ):
            mx.compile(lambda dx, state=state, x=x: step(state, x, dx)[1])(mx.ones(2))
        assert state.leaves[""]["step"] == t
        assert_close(x, [1 - t / 2] * 2, atol=1e-5)
        state, x = step(state, x, mx.ones(2))


@pytest.mark.parametrize("transform", [mx.compile, mx.vmap])
def test_a_whole_run_may_be_inside_an_mlx_transform(transform):
    def run(x):
        state = optim.setup(optim.Adam(0.1), x)
        for dx in grads:
            state, x = optim.update(state, x, mx.array(dx) + 0 * x)
        return x

    start, *grads = np.random.default_rng(0).standard_normal((4, 3), np.float32)
    expected = oracles.adam(start, np.array(grads, float), lambda t: 0.1)
    assert_close(transform(run)(mx.array(start[None]))[0], expected)


def test_mlx_memory_stays_flat():
    x, dx = mx.ones(1000), mx.ones(1000)
    state, used = optim.setup(optim.Adam(), x), []
    for _ in range(1000):
        state, x = optim.update(state, x, dx + 1)
        used.append(mx.get_active_memory())
    assert max(used[10:]) <= used[9] + 2 * x.nbytes


def test_an_mlx_module_is_stepped_in_place():
    net = mlx.nn.Linear(2, 1)
    net.freeze(keys="bias")
    weight, bias = np.array(net.weight), np.array(net.bias)
    _, grads = mlx.nn.value_and_grad(net, lambda: net(mx.ones(2)).sum())()
    _, result = optim.update(optim.setup(optim.SGD(1.0), net), net, grads, inplace=True)
    assert result is net
    assert_close([net.weight, net.bias], [weight - 1, bias])


def test_mlx_compiles_a_step_for_its_gpu_once_for_a_whole_schedule(monkeypatch):
    monkeypatch.setattr("portarr_ext.mlx.routes.programs.on_gpu", lambda: True)
    traces, compile_ = [], mx.compile
    monkeypatch.setattr(mx, "compile", lambda f: compile_(lambda *a: traces.append(1) or f(*a)))
    host = np.random.default_rng(0).standard_normal((4, 1 << 18), np.float32)
    x, *grads = map(mx.array, host)
    state = optim.setup(optim.Adam(lambda t: 0.1 / t), x)
    with pa.record() as calls:
        for dx in grads:
            state, x = optim.update(state, x, dx, inplace=True)
    assert {call.reason for call in calls} == {"mx.compile"} and len(traces) == 1
    assert_close(x, oracles.adam(host[0], host[1:].astype(float), lambda t: 0.1 / t))

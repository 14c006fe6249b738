"""Arrays spread over the two JAX devices that the root conftest asks for."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close

SPECS = {"rows": P("x"), "columns": P(None, "x"), "replicated": P()}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    # Reversed, because JAX refuses to mix arrays whose devices are in different orders.
    first, second = jax.devices("cpu")
    return Mesh([second, first], ("x",), axis_types=(request.param,))


def wholes(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal((4, 6), np.float32) for name in SPECS}


def spread(mesh, hosts, spec=None):
    specs = {name: SPECS[name] if spec is None else spec for name in hosts}
    return {name: jax.device_put(x, NamedSharding(mesh, specs[name])) for name, x in hosts.items()}


def assert_sharded(x, mesh, spec):
    assert x.sharding.is_equivalent_to(NamedSharding(mesh, spec), x.ndim), (x.sharding, spec)


def rules(name):
    if name == "lamb":
        return optim.LAMB(lr=0.1, eps=1e-6, weight_decay=0), optax.lamb(0.1)
    # With momentum the step is proportional to the gradient; Adam would hide a wrong norm.
    ours = optim.chain(optim.ClipGlobalNorm(0.5), optim.Momentum(lr=0.1, momentum=0.9))
    return ours, optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1, momentum=0.9))


@pytest.mark.parametrize(
    ("name", "how"),
    [("clip", "plain"), ("clip", "inplace"), ("clip", "jit"), ("clip", "other"), ("lamb", "plain")],
)
def test_steps_keep_shardings_and_norms_span_the_shards(mesh, name, how):
    rule, oracle = rules(name)
    params, expected = spread(mesh, wholes(0)), wholes(0)
    state, their_state = optim.setup(rule, params), oracle.init(expected)
    update = jax.jit(optim.update) if how == "jit" else optim.update
    other = P() if mesh.explicit_axes else P(None, "x")  # JAX never reshards explicit axes unasked
    for step in (1, 2, None):
        for path, x in params.items():
            kept = [a for a in pa.leaves(state.leaves[path]) if a.shape == x.shape]
            assert kept
            for a in (x, *kept):
                assert_sharded(a, mesh, SPECS[path])
        if step:
            grads = spread(mesh, wholes(step), other if how == "other" else None)
            options = {"inplace": True} if how == "inplace" else {}
            state, params = update(state, params, grads, **options)
            change, their_state = oracle.update(wholes(step), their_state, expected)
            expected = optax.apply_updates(expected, change)
    assert_close(params, expected)


def test_similar_casts_and_checkpoints_keep_shardings(mesh, tmp_path):
    params = spread(mesh, wholes(0))
    pa.save(tmp_path / "p.safetensors", params)
    for tree in (
        pa.fmap(lambda x: pa.similar(x, dtype="int8", fill=1), params),
        pa.to_device(params, pa.device_of(params), dtype="bfloat16"),
        pa.to_device(params, pa.device_of(params), copy=True),
        pa.load(tmp_path / "p.safetensors", like=params),
    ):
        for path, x in tree.items():
            assert_sharded(x, mesh, SPECS[path])


def test_similar_in_another_shape_and_adapt_give_arrays_that_can_meet_the_original(mesh):
    x = spread(mesh, wholes(0))["rows"]
    assert_close(x * pa.similar(x, 6, fill=2), 2 * wholes(0)["rows"])
    assert_close(x * pa.adapt(np.full(6, 2.0), x), 2 * wholes(0)["rows"])


CALLS = {
    "matmul": pa.matmul,
    "linear": pa.linear,
    "softmax": lambda x, m: pa.softmax(x),
    "attention": lambda x, m: pa.attention(x, x, x, causal=True),
    "max_pool": lambda x, m: pa.max_pool(x, 3, padding=1),
    "avg_pool": lambda x, m: pa.avg_pool(x, 3, padding=1, count_include_pad=False),
    "adaptive_avg_pool": lambda x, m: pa.adaptive_avg_pool(x, 4),
    "conv": lambda x, m: pa.conv(x, m.reshape(2, 2, 3, 3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_operations_keep_a_sharded_batch(mesh, name):
    rng = np.random.default_rng(0)
    x, m = rng.standard_normal((4, 2, 6, 6), np.float32), rng.standard_normal((6, 6), np.float32)
    y = CALLS[name](*spread(mesh, {"rows": x, "replicated": m}).values())
    assert_sharded(y, mesh, P("x"))
    assert_close(y, CALLS[name](jax.device_put(x), jax.device_put(m)))


@pytest.mark.parametrize(("rows", "picks"), [(P(), P("x")), (P("x"), P())])
def test_embedding_is_sharded_like_its_ids(mesh, rows, picks):
    table, ids = wholes(0)["rows"], np.int32([3, 0, 1, 3])
    layouts = NamedSharding(mesh, rows), NamedSharding(mesh, picks)
    y = pa.embedding(*jax.device_put((table, ids), layouts))
    assert_close(y, table[ids])
    assert_sharded(y, mesh, picks)


def test_dropout_keeps_the_sharding_and_does_not_depend_on_it(mesh):
    host = wholes(0)["columns"]
    x = spread(mesh, {"columns": host})["columns"]
    y = pa.dropout(x, 0.4, pa.random.key(5, pa.device_of(x)))
    assert_sharded(y, mesh, SPECS["columns"])
    assert_close(y, pa.dropout(host, 0.4, pa.random.key(5)), rtol=0, atol=0)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_compiled_step_keeps_shardings(mesh, inplace):
    def loss(params):
        return sum(pa.namespace(x).sum(pa.namespace(x).sin(x) * x) for x in params.values())

    @pa.compile
    def step(state, params):
        return optim.update(state, params, pa.value_and_grad(loss)(params)[1], inplace=inplace)

    rule, oracle = rules("clip")
    params, expected = spread(mesh, wholes(0)), pa.to_device(wholes(0), "jax:cpu:0")
    state, their_state = optim.setup(rule, params), oracle.init(expected)
    for _ in range(2):
        state, params = step(state, params)
        updates, their_state = oracle.update(jax.grad(loss)(expected), their_state)
        expected = optax.apply_updates(expected, updates)
        for path, x in params.items():
            for a in (x, *(a for a in pa.leaves(state.leaves[path]) if a.shape == x.shape)):
                assert_sharded(a, mesh, SPECS[path])
    assert_close(params, expected, atol=1e-6)


def test_one_compiled_function_serves_each_sharding(mesh):
    @pa.compile
    def f(x, a):
        xp = pa.namespace(x)
        return pa.scan(lambda c, _: (c * a + xp.ones_like(c), None), pa.relu(x), length=2)[0]

    hosts = wholes(0)
    for name, x in spread(mesh, hosts).items():
        assert_sharded(y := f(x, 2.0), mesh, SPECS[name])
        assert_close(y, np.maximum(hosts[name], 0) * 4 + 3)

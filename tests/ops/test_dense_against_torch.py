"""Values and gradients of the products and network operations, on seeded random geometries."""

import importlib

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional

import portarr as pa
from portarr_conformance import assert_close

# Each case is our function, torch's, the floating arrays, and the arrays that have no gradient.


def _sizes(rng, count, most=6):
    return rng.integers(1, most + 1, count).tolist()


def _thinned(rng, shape):
    return [n if rng.random() < 0.6 else 1 for n in shape]


def matmul(rng):
    *batch, m, k, n = _sizes(rng, 5)
    left = [k] if rng.random() < 0.3 else [*_thinned(rng, batch), m, k]
    return pa.matmul, torch.matmul, [left, [*batch[rng.integers(3) :], k, n]], []


def batched_matmul(rng):
    *batch, m, k, n = _sizes(rng, 5)
    alpha, beta = rng.normal(size=2).tolist()
    return (
        lambda *x: pa.batched_matmul(*x, transpose_a=True, alpha=alpha, beta=beta),
        lambda a, b, c: alpha * a.mT @ b + beta * c,
        [
            [*_thinned(rng, batch), k, m],
            [*batch[rng.integers(3) :], k, n],
            _thinned(rng, [*batch, m, n]),
        ],
        [],
    )


def linear(rng):
    *batch, k, n = _sizes(rng, rng.integers(2, 5))
    return pa.linear, functional.linear, [[*batch, k], [n, k], [n]], []


def activations(rng):
    return (
        lambda x: pa.gelu(3 * x) + pa.gelu(x * 2, approximate=True) + pa.relu(x),
        lambda x: functional.gelu(3 * x) + functional.gelu(x * 2, approximate="tanh") + x.relu(),
        [_sizes(rng, rng.integers(1, 3), 40)],
        [],
    )


def softmaxes(rng):
    axis = int(rng.integers(-3, 3))
    return (
        lambda x: pa.softmax(x, axis) + pa.log_softmax(x, axis),
        lambda x: x.softmax(axis) + x.log_softmax(axis),
        [_sizes(rng, 3, 12)],
        [],
    )


def layer_norm(rng):
    shape = [*_sizes(rng, rng.integers(3)), int(rng.integers(4, 70))]
    return (
        pa.layer_norm,
        lambda x, *affine: functional.layer_norm(x, x.shape[-1:], *affine),
        [shape, shape[-1:], shape[-1:]][: rng.integers(1, 4)],
        [],
    )


def embedding(rng):
    rows, width, *shape = _sizes(rng, 4)
    ids = rng.integers(0, rows, shape, np.int32)
    return pa.embedding, lambda table, ids: table[ids], [[rows, width]], [ids]


def _cross_entropy(rng, soft):
    *batch, classes = _sizes(rng, rng.integers(1, 4), 9)
    reduction = str(rng.choice(["mean", "sum", "none"]))

    def theirs(x, target):
        target = target.reshape(-1, classes) if soft else target.reshape(-1).long()
        loss = functional.cross_entropy(x.reshape(-1, classes), target, reduction=reduction)
        return loss.reshape(batch) if reduction == "none" else loss

    ids = [] if soft else [np.asarray(rng.integers(0, classes, batch, np.int32))]
    shapes = [[*batch, classes]] * (1 + soft)
    return lambda *x: pa.cross_entropy(*x, reduction=reduction), theirs, shapes, ids


def cross_entropy(rng):
    return _cross_entropy(rng, False)


def cross_entropy_of_probabilities(rng):
    return _cross_entropy(rng, True)


def _attention(rng, added):
    *batch, groups, sharing = _sizes(rng, rng.choice([2, 3, 3, 4]), 3)
    length, keys, dim, width = _sizes(rng, 4)
    causal, scale = bool(rng.integers(2)), rng.choice([None, 0.7])
    shapes = [
        [*batch, groups * sharing, length, dim],
        [*batch, groups, keys, dim],
        [*batch, groups, keys, rng.choice([dim, width])],
    ]
    mask = _thinned(rng, [*batch, groups * sharing, length, keys])

    def theirs(q, k, v, mask):
        mask = mask if added else torch.where(mask, 0, -torch.inf).double()
        if causal:
            mask = mask + torch.full((length, keys), -torch.inf).triu(1)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return functional.scaled_dot_product_attention(
                q, k, v, mask, scale=scale, enable_gqa=True
            )

    return (
        lambda q, k, v, mask: pa.attention(q, k, v, mask=mask, causal=causal, scale=scale),
        theirs,
        shapes + [mask] * added,
        [] if added else [rng.random(mask) < 0.6],
    )


def attention(rng):
    return _attention(rng, False)


def attention_with_an_added_mask(rng):
    return _attention(rng, True)


def formulas(rng):
    names = [
        "sigmoid",
        "log_sigmoid",
        "silu",
        "softplus",
        "mish",
        "hardswish",
        "erf",
        "leaky_relu",
        "elu",
    ]
    special = {"log_sigmoid": functional.logsigmoid, "erf": torch.erf}
    theirs = [special.get(name) or getattr(functional, name) for name in names]
    return (
        lambda x: pa.namespace(x).stack([getattr(pa, name)(3 * x) for name in names]),
        lambda x: torch.stack([f(3 * x) for f in theirs]),
        [_sizes(rng, rng.integers(1, 3), 20)],
        [],
    )


def logsumexp(rng):
    axes, keep = tuple(rng.permutation(3)[: rng.integers(1, 4)].tolist()), bool(rng.integers(2))
    return (
        lambda x: pa.logsumexp(x, axes, keepdims=keep),
        lambda x: x.logsumexp(axes, keep),
        [_sizes(rng, 3, 12)],
        [],
    )


def rms_norm(rng):
    shape = [*_sizes(rng, rng.integers(3)), int(rng.integers(4, 70))]
    return (
        pa.rms_norm,
        lambda x, *weight: functional.rms_norm(x, x.shape[-1:], *weight, eps=1e-6),
        [shape, shape[-1:]][: rng.integers(1, 3)],
        [],
    )


def _in_either_layout(rng, ours, theirs, shape, *others):
    """A case of functions of `(batch, channels, *space)`, whose channels may be put last."""
    if rng.integers(2):
        return ours, theirs, [shape, *others], []
    return (
        lambda *arrays: ours(*arrays, channels_last=True),
        lambda x, *rest: theirs(x.movedim(-1, 1), *rest).movedim(1, -1),
        [[shape[0], *shape[2:], shape[1]], *others],
        [],
    )


def channel_norms(rng):
    groups, each = _sizes(rng, 2, 3)
    channels, space = groups * each, [n + 3 for n in _sizes(rng, rng.integers(1, 3), 3)]
    running = np.float32([rng.normal(size=channels), rng.random(channels) + 0.5])

    def ours(x, weight, bias, mean, var, **layout):
        y = pa.group_norm(x, groups, weight, bias, **layout)
        y = y + pa.batch_norm(x, mean, var, weight, bias, **layout)
        return y + pa.batch_norm_train(x, mean, var, weight, bias, **layout)[0]

    def theirs(x, weight, bias, mean, var):
        y = functional.group_norm(x.contiguous(), groups, weight, bias)
        y = y + functional.batch_norm(x, mean.double(), var.double(), weight, bias)
        return y + functional.batch_norm(x, None, None, weight, bias, training=True)

    case = _in_either_layout(rng, ours, theirs, [2, channels, *space], [channels], [channels])
    return *case[:3], list(running)


def conv_transpose(rng):
    rank, (batch, groups, inner, outer) = int(rng.integers(1, 3)), _sizes(rng, 4, 2)
    stride, dilation, window, space = (_sizes(rng, rank, 3) for _ in range(4))
    options = {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "padding": [int(rng.integers((n + 1) // 2)) for n in window],
        "output_padding": rng.integers(np.maximum(stride, dilation)).tolist(),
    }
    return _in_either_layout(
        rng,
        lambda *arrays, **layout: pa.conv_transpose(*arrays, **options, **layout),
        lambda *arrays: getattr(functional, f"conv_transpose{rank}d")(*arrays, **options),
        [batch, groups * inner, *space],
        [groups * inner, outer, *window],
        [groups * outer],
    )


def resize(rng):
    rank, corners = int(rng.integers(1, 4)), [None, False, True][rng.integers(3)]
    size, linear = _sizes(rng, rank, 9), ["linear", "bilinear", "trilinear"][rank - 1]
    options = {} if corners is None else {"mode": "linear", "align_corners": corners}
    return _in_either_layout(
        rng,
        lambda x, **layout: pa.resize(x, size, **options, **layout),
        lambda x: functional.interpolate(x, size, None, linear if options else "nearest", corners),
        _sizes(rng, rank + 2),
    )


def pad(rng):
    modes = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    mode, shape = str(rng.choice([*modes])), _sizes(rng, rng.integers(3, 6))
    widths = [rng.integers(n, size=2).tolist() for n in shape[2:]]
    value = {"value": 0.5} if mode == "constant" else {}
    return (
        lambda x: pa.pad(x, [(0, 0), (0, 0), *widths], mode=mode, **value),
        lambda x: functional.pad(x, np.ravel(widths[::-1]).tolist(), modes[mode], **value),
        [shape],
        [],
    )


def scatter(rng):
    shape, axis, count = _sizes(rng, 3), int(rng.integers(-3, 3)), int(rng.integers(1, 9))
    reduce, taken = str(rng.choice(["sum", "max", "min"])), list(shape)
    taken[axis] = count

    def theirs(x, values, index):
        places = index.long().expand(values.movedim(axis, -1).shape).movedim(-1, axis)
        return x.scatter_reduce(axis, places, values, reduce if reduce == "sum" else f"a{reduce}")

    return (
        lambda x, values, index: pa.scatter(x, index, values, axis=axis, reduce=reduce),
        theirs,
        [shape, taken],
        [rng.integers(0, shape[axis], count, np.int32)],
    )


def top_k(rng):
    shape, axis = _sizes(rng, 3, 9), int(rng.integers(-3, 3))
    k = int(rng.integers(shape[axis])) + 1
    return lambda x: pa.top_k(x, k, axis=axis)[0], lambda x: x.topk(k, axis)[0], [shape], []


def einsum(rng):
    lengths = dict(zip("abcde", _sizes(rng, 5, 3), strict=True))
    terms = ["".join(rng.choice([*lengths], n)) for n in _sizes(rng, rng.integers(2, 5), 3)]
    result = "".join(rng.permutation(sorted(set("".join(terms))))[: rng.integers(4)])
    equation = ",".join(f"...{term}" for term in terms) + f"->...{result}" * int(rng.integers(2))
    return (
        lambda *arrays: pa.einsum(equation, *arrays),
        lambda *arrays: torch.einsum(equation, *arrays),
        [[*_thinned(rng, [2, 3])[rng.integers(3) :], *map(lengths.get, term)] for term in terms],
        [],
    )


def binary_cross_entropy(rng):
    how = {"reduction": str(rng.choice(["mean", "sum", "none"]))}
    return (
        lambda x, p: pa.binary_cross_entropy(3 * x, p, **how),
        lambda x, p: functional.binary_cross_entropy_with_logits(3 * x, p, **how),
        [_sizes(rng, rng.integers(1, 3))] * 2,
        [],
    )


def cross_entropy_with_options(rng):
    rows, classes = _sizes(rng, 2, 9)
    ids = np.int32([0, *rng.choice([-100, *range(classes)], rows - 1)])
    soft, weight = rng.random() < 0.3, rng.random(classes, np.float32) + 0.5
    options = {
        "reduction": str(rng.choice(["mean", "sum", "none"])),
        "label_smoothing": float(rng.choice([0, 0.1, 1])),
        **({} if soft else {"ignore_index": -100}),
    }

    def theirs(x, target, weight):
        return functional.cross_entropy(
            x, target if soft else target.long(), weight.double(), **options
        )

    return (
        lambda x, target, weight: pa.cross_entropy(x, target, weight=weight, **options),
        theirs,
        [[rows, classes]] * (1 + soft),
        [weight] if soft else [ids, weight],
    )


CASES = [
    matmul,
    batched_matmul,
    linear,
    activations,
    softmaxes,
    layer_norm,
    embedding,
    cross_entropy,
    cross_entropy_of_probabilities,
    attention,
    attention_with_an_added_mask,
    formulas,
    logsumexp,
    rms_norm,
    channel_norms,
    conv_transpose,
    resize,
    pad,
    scatter,
    top_k,
    einsum,
    binary_cross_entropy,
    cross_entropy_with_options,
]
each_case = pytest.mark.parametrize("case", CASES)


def drawn(case, seed, dtype="float32"):
    """Our function, its arguments, a gradient of its result, and torch's answers in float64."""
    rng = np.random.default_rng([seed, CASES.index(case)])
    ours, theirs, shapes, fixed = case(rng)
    arrays = [rng.normal(size=shape).astype(dtype) for shape in shapes]
    exact = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    y = theirs(*exact, *map(torch.from_numpy, fixed))
    dy = np.array(rng.normal(size=y.shape), dtype)
    grads = torch.autograd.grad(y, exact, torch.from_numpy(dy).double())
    return ours, (arrays, fixed, dy), [y.detach(), list(grads)]


def with_gradients(ours, arrays, fixed, dy):
    def loss(arrays):
        y = ours(*arrays, *fixed)
        return pa.namespace(y).sum(y * dy), y

    (_, y), grads = pa.value_and_grad(loss, has_aux=True)(arrays)
    return [y, grads]


@each_case
@pytest.mark.parametrize(
    ("device", "seeds"),
    [("numpy", 25), ("torch:cpu", 25), ("mlx", 25), ("array_api_strict:no_float64", 8)],
)
def test_values_and_gradients(case, device, seeds):
    for seed in range(seeds):
        ours, args, expected = drawn(case, seed)
        found = with_gradients(ours, *pa.to_device(args, device))
        assert_close(found, expected, atol=3e-5, note=f"seed {seed}")


@pytest.mark.parametrize(
    "case", [batched_matmul, linear, activations, softmaxes, layer_norm, attention]
)
@pytest.mark.parametrize("device", ["numpy", "mlx", "array_api_strict"])
def test_float64_keeps_its_precision(case, device):
    ours, args, expected = drawn(case, 1, "float64")
    found = with_gradients(ours, *pa.to_device(args, device))
    assert_close(found, expected, rtol=1e-12, atol=1e-12, check_dtype=True)


@each_case
def test_every_route_in_both_directions_is_tuned_on_numpy(case):
    with pa.record() as calls:
        for seed in range(4):
            ours, args, _ = drawn(case, seed)
            with_gradients(ours, *args)
    assert calls
    assert {call.op for call in calls if call.kind == "generic"} <= {"attention_mask_grad"}


@each_case
def test_jax_jit_and_grad(case):
    ours, args, expected = drawn(case, 2)
    found = jax.jit(with_gradients, static_argnums=0)(ours, *pa.to_device(args, "jax"))
    assert_close(found, expected, atol=3e-5)


@each_case
@pytest.mark.parametrize(
    ("device", "vmap"),
    [("jax", lambda f: jax.jit(jax.vmap(f))), ("torch:cpu", torch.vmap), ("mlx", mx.vmap)],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap(case, device, vmap):
    ours, (arrays, fixed, _), _ = drawn(case, 0)
    stacked = [np.stack([x, np.flip(x)]) for x in arrays + fixed]
    expected = np.stack([ours(*(np.asarray(x[i]) for x in stacked)) for i in range(2)])
    assert_close(vmap(ours)(*pa.to_device(stacked, device)), expected, atol=3e-5)


@each_case
def test_torch_compile_makes_one_graph(case):
    ours, args, expected = drawn(case, 0)
    torch.compiler.reset()
    whole = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_close(with_gradients(whole, *pa.to_device(args, "torch:cpu")), expected, atol=3e-5)


@pytest.mark.parametrize("device", ["numpy", "jax", "mlx", "torch:cpu", "array_api_strict"])
@pytest.mark.parametrize("added", [False, True])
def test_attention_in_blocks_of_queries(added, device, monkeypatch):
    # A last, shorter block would double the time that JAX takes to compile.
    rng, length = np.random.default_rng(0), 64 if device == "jax" else 70
    q, k, v, dy = (rng.normal(size=(1, heads, length, 4)).astype("f4") for heads in (2, 1, 1, 2))
    mask = rng.normal(size=(length, length)).astype("f4") if added else rng.random(length) < 0.5

    def ours(q, k, v, mask):
        return pa.attention(q, k, v, mask=mask, causal=True)

    args = ([q, k, v, mask], [], dy) if added else ([q, k, v], [mask], dy)
    expected = with_gradients(ours, *pa.to_device(args, "torch:cpu", dtype="float64"))
    monkeypatch.setattr(importlib.import_module("portarr.ops.attention"), "SCORES", 64)
    for module in ("jax.routes.dense", "mlx.routes.dense", "torch.routes.network"):
        monkeypatch.setattr(f"portarr_ext.{module}.SCORES", 64)
    monkeypatch.setattr("portarr_ext.host.rules.attention._QUERIES", 16)
    assert_close(with_gradients(ours, *pa.to_device(args, device)), expected, atol=3e-5)


@pytest.mark.parametrize(("device", "trace"), [("jax", jax.jit), ("mlx", mx.vmap)])
def test_a_traced_id_out_of_range_gives_nan(device, trace):
    x, ids = pa.to_device((np.ones((3, 2, 2), "f4"), np.int32([[0, -1], [2, 0], [1, 0]])), device)
    rows, losses = pa.to_device(
        trace(
            lambda x, ids: (
                pa.embedding(x.reshape(-1, 2)[:2], ids),
                pa.cross_entropy(x, ids, reduction="none"),
            )
        )(x, ids),
        "numpy",
    )
    wrong = [[False, True], [True, False], [False, False]]
    assert np.isnan(rows).all(-1).tolist() == np.isnan(losses).tolist() == wrong


def test_jax_products_ask_for_true_float32_unless_told_otherwise():
    x = jax.numpy.ones((1, 2, 2))
    for f in (
        pa.matmul,
        pa.batched_matmul,
        lambda a, b: pa.linear(a, b[0]),
        lambda a, b: pa.attention(a, b, b),
    ):
        assert "HIGHEST" in str(jax.make_jaxpr(f)(x, x))
        with jax.default_matmul_precision("bfloat16"):
            assert "HIGHEST" not in str(jax.make_jaxpr(f)(x, x))


@pytest.mark.parametrize("name", ["matmul", "tensordot", "vecdot"])
def test_the_namespaces_products_on_jax_ask_for_every_bit(name):
    x = jax.numpy.ones((2, 2))
    for xp in (pa.namespace(x), pa.namespace(x).linalg):
        assert "HIGHEST" in str(jax.make_jaxpr(getattr(xp, name))(x, x))

"""What the products and network operations refuse, and how they say so."""

import numpy as np
import pytest
import torch

import portarr as pa
from portarr.dispatch.op import Op
from portarr.plugin import operation_of
from portarr_conformance import assert_close
from portarr_conformance.checks import normal

X, INTS = np.ones((2, 2), np.float32), np.ones((2, 2), np.int32)
FIXED = np.broadcast_to(X, X.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pa.matmul([[1.0]], X), "matmul: a must be an array"),
        (lambda: pa.matmul(X, None), "matmul: b must be an array"),
        (lambda: pa.matmul(X > 0, X > 0), "a is bool"),
        (lambda: pa.matmul(np.ma.array(X), X), "masked"),
        (lambda: pa.matmul(torch.eye(2).to_sparse(), torch.eye(2)), "sparse"),
        (lambda: pa.matmul(INTS.astype("u8"), INTS), "no integer dtype"),
        (lambda: pa.batched_matmul(X, X, alpha="2"), "alpha must be a real number"),
        (lambda: pa.batched_matmul(X, X, X, beta=1j), "beta must be a real number"),
        (lambda: pa.batched_matmul(X, X, transpose_a="N"), "transpose_a must be True or False"),
        (lambda: pa.batched_matmul(X, X, out=X.astype(float)), "out is float64"),
        (lambda: pa.gelu(X, "none"), "approximate must be True or False"),
        (lambda: pa.softmax(INTS), "x is int32; cast it"),
        (lambda: pa.softmax(X, (0, 1)), "axis must be an int"),
        (lambda: pa.embedding(X, X), "ids is float32"),
        (lambda: pa.attention(X, X, X, mask=INTS), "mask is int32"),
        (lambda: pa.attention(X, X, X, causal=True, offset=0.5), "offset"),
        (lambda: pa.silu(INTS), "silu: x is int32"),
        (lambda: pa.leaky_relu(X, X), "slope must be a real number"),
        (lambda: pa.logsumexp(X, 0.0), "axis must be an int"),
        (lambda: pa.scatter(INTS, INTS[0], X), "cannot hold values of float32"),
        (lambda: pa.scatter(X, X[0], X), "index is float32"),
        (lambda: pa.resize(INTS[None], 3, mode="linear"), "x is int32"),
        (lambda: pa.einsum(X, X), "an equation"),
        (lambda: pa.einsum("ij,jk", X, [[1.0]]), "array 1 must be an array"),
        (lambda: pa.binary_cross_entropy(INTS, X), "logits is int32"),
    ],
)
def test_wrong_types(call, message):
    with pytest.raises(pa.ArgumentTypeError, match=message):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pa.matmul(X, np.array(1.0)), "at least one axis"),
        (lambda: pa.batched_matmul(INTS, INTS, alpha=0.5), "alpha=0.5 is no int32"),
        (lambda: pa.batched_matmul(X, X, out=X[:1]), r"shape \(2, 2\)"),
        (lambda: pa.batched_matmul(X, X, out=FIXED), "read-only"),
        (lambda: pa.layer_norm(X, eps=-1), "eps"),
        (lambda: pa.cross_entropy(X, X, reduction="avg"), "reduction"),
        (lambda: pa.embedding(X, np.uint64([2**63])), str(2**63)),
    ],
)
def test_wrong_values(call, message):
    with pytest.raises(pa.ArgumentError, match=message):
        call()


MISTAKES = [
    (lambda x, i: pa.attention(x, x, x, offset=1), "needs causal=True"),
    (lambda x, i: pa.logsumexp(x, (0, -2)), "names an axis twice"),
    (lambda x, i: pa.logsumexp(x, 2), "no axis 2"),
    (lambda x, i: pa.rms_norm(x, x), "weight"),
    (lambda x, i: pa.group_norm(x, 3), "groups=3 must divide the 2 channels"),
    (lambda x, i: pa.batch_norm(x, x[0], x), r"\(channels,\)"),
    (lambda x, i: pa.batch_norm_train(x[:1], x[0], x[0]), "two values for each channel"),
    (lambda x, i: pa.batch_norm_train(x, x[0], x[0], momentum=2), "momentum must be from 0 to 1"),
    (lambda x, i: pa.scatter(x, i, x), "index must have one axis"),
    (lambda x, i: pa.scatter(x, i[0], x, reduce="add"), "'set', 'sum', 'max' or 'min'"),
    (lambda x, i: pa.top_k(x, 3), "k=3 is more than axis 1 holds"),
    (lambda x, i: pa.pad(x, (1, 1, 2, 2)), "such a pair for each axis"),
    (lambda x, i: pa.pad(x, -1), "widths"),
    (lambda x, i: pa.pad(i, 1, value=0.5), "value=0.5 is no int32"),
    (lambda x, i: pa.pad(x, 1, mode="edge", value=1), "value needs mode='constant'"),
    (lambda x, i: pa.pad(x[:0], 1, mode="wrap"), "cannot extend an empty axis"),
    (lambda x, i: pa.resize(x, 3), "resize"),
    (lambda x, i: pa.resize(x[None], 3, mode="bilinear"), "'nearest' or 'linear'"),
    (lambda x, i: pa.resize(x[None], 3, align_corners=True), "needs mode='linear'"),
    (lambda x, i: pa.conv_transpose(x[None], x[None]), r"need w \(in, out / groups"),
    (lambda x, i: pa.conv_transpose(x[None], x[:, None], output_padding=1), "less than the stride"),
    (lambda x, i: pa.conv_transpose(x[None], x[:, None], padding=2), "leaves nothing"),
    (lambda x, i: pa.conv_transpose(x[None], x[:, None], padding="same"), "not 'same'"),
    (lambda x, i: pa.einsum("i1", x), "each term must be letters"),
    (lambda x, i: pa.einsum("ij,jk", x), "2 terms need as many arrays"),
    (lambda x, i: pa.einsum("i", x), "a letter for each of the 2 axes"),
    (lambda x, i: pa.einsum("ij,jk", x, x[:0]), "'j' stands for lengths that do not broadcast"),
    (lambda x, i: pa.einsum("ij->k", x), "must be an input's"),
    (lambda x, i: pa.einsum("ij->ii", x), "appear once"),
    (lambda x, i: pa.binary_cross_entropy(x, x[0]), "the shape of logits"),
    (lambda x, i: pa.cross_entropy(x, x, ignore_index=0), "needs a target of ids"),
    (lambda x, i: pa.cross_entropy(x, i[0], weight=x), r"weight must be \(classes,\)"),
    (lambda x, i: pa.cross_entropy(x, i[0], label_smoothing=2), "from 0 to 1"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES)
def test_a_mistake_has_one_message_everywhere(call, message):
    said = set()
    for device in "numpy", "torch:cpu", "mlx", "jax":
        for f in call, pa.compile(call):
            with pytest.raises(pa.ArgumentError, match=message) as caught:
                f(*pa.to_device((X, INTS), device))
            said.add(str(caught.value))
    assert len(said) == 1


@pytest.mark.parametrize(
    ("here", "there"),
    [
        ("numpy", "torch:cpu"),
        ("torch:cpu", "torch:meta"),
        ("jax:cpu:0", "jax:cpu:1"),
        ("mlx", "numpy"),
    ],
)
def test_two_devices_raise(here, there):
    x, (y, ids) = pa.to_device(X, here), pa.to_device((X, INTS[0]), there)
    pa.matmul(x, x)  # whose route is now known, and must not serve the calls below
    for call in (
        lambda: pa.matmul(x, y),
        lambda: pa.batched_matmul(x, x, y, beta=0),
        lambda: pa.batched_matmul(x, x, out=y),
        lambda: pa.layer_norm(x, y[0]),
        lambda: pa.embedding(x, ids),
        lambda: pa.cross_entropy(x, ids),
        lambda: pa.cross_entropy(x, x, weight=y[0]),
        lambda: pa.binary_cross_entropy(x, y),
        lambda: pa.einsum("ij,kl", x, y),
        lambda: pa.scatter(x, ids, x),
        lambda: pa.batch_norm(x, y[0], y[0]),
        lambda: pa.conv_transpose(x[None], y[:, None]),
        lambda: pa.conv_transpose(x[None], x[:, None], y[0, :1]),
        lambda: pa.attention(x, x, x, mask=y > 0),
    ):
        with pytest.raises(pa.DeviceError, match=f"{here} and on {there}.*to_device"):
            call()


@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "mlx", "jax:cpu:0"])
def test_a_known_route_of_matmul_changes_nothing(device, monkeypatch):
    host = np.arange(6, dtype=np.float32).reshape(2, 3)
    a, b, half = pa.to_device((host, host.T.copy(), host.T.astype(np.float16)), device)
    for function in (pa.matmul, pa.batched_matmul):
        chosen = pa.explain(
            operation_of(function), a, b, *[None, 1, 1, None] * (function is not pa.matmul)
        )
        function(a, b)
        with monkeypatch.context() as patch, pa.record() as calls:
            patch.delattr(Op, "choose")
            assert_close(function(a, b), host @ host.T)
        assert [(call.kind, call.reason) for call in calls] == [(chosen.kind, chosen.reason)]
    assert_close([pa.matmul(a, b), pa.matmul(a, half)], [host @ host.T] * 2, check_dtype=True)
    stack = normal(2, 5, 5)
    moved = pa.to_device(stack, device)
    assert_close(pa.batched_matmul(moved, moved), stack @ stack)
    for function in (pa.matmul, pa.batched_matmul):
        for wrong in (a, a), (moved, a), (moved, pa.to_device(normal(3, 5, 5), device)):
            with pytest.raises(pa.ArgumentError, match="matmul"):
                function(*wrong)
    with pytest.raises(pa.ArgumentError, match="batched_matmul"):
        pa.batched_matmul(a, a[0])


def test_a_route_that_depends_on_more_than_the_signature_is_chosen_at_each_call():
    x = pa.to_device(normal(2048, 2, 2), "torch:cpu")
    followed = x.clone().requires_grad_()
    with pa.record() as calls:
        results = [pa.matmul(y, y) for y in (followed, x, followed, x)]
    assert [call.kind for call in calls] == ["native", "kernel"] * 2
    assert results[2].grad_fn is not None


def test_a_known_route_serves_no_array_that_the_checks_refuse():
    x = pa.to_device(X, "torch:cpu")
    for plain, odd in (X, np.ma.masked_array(X)), (x, x.to_sparse()), (X, X.tolist()):
        pa.matmul(plain, plain)
        for pair in (plain, odd), (odd, plain):
            with pytest.raises(pa.ArgumentTypeError):
                pa.matmul(*pair)


def test_zero_times_nan_is_nan_in_the_smallest_products():
    for k in (1, 2):
        assert np.isnan(pa.matmul(np.zeros((1, k)), np.full((k, 3), np.nan))).all()


def test_a_users_route_comes_before_a_known_one(monkeypatch):
    pa.matmul(X, X)
    operation = operation_of(pa.matmul)
    monkeypatch.setitem(operation.candidates, "numpy", list(operation.candidates["numpy"]))
    pa.matmul.register("numpy")(lambda a, b: -np.matmul(a, b))
    assert_close(pa.matmul(X, X), -X @ X)


def test_numpy_scalars_and_0d_arrays():
    x = np.array(2, np.float32)
    found = [pa.softmax(x, np.int8(0)), pa.gelu(x, np.True_), pa.layer_norm(X, eps=np.float64(1))]
    assert [(type(y), y.dtype) for y in found] == [(np.ndarray, np.float32)] * 3
    assert_close(found, [1, 1.954598, 0 * X])


def test_out_takes_part_in_torchs_autograd():
    a, out = torch.ones(1, 2, 2, requires_grad=True), torch.empty(1, 2, 2)
    pa.batched_matmul(a, a, out=out).sum().backward()
    assert_close(a.grad, np.full((1, 2, 2), 4))

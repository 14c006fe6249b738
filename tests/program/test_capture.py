"""What a capture refuses, what it simplifies, and how its program is seen."""

import inspect
import pickle

import jax
import mlx.core as mx
import numpy as np
import pytest
import torch

import portarr as pa
from portarr_conformance import assert_close

X = np.array([1.0, 2.0, 3.0], np.float32)


def names(f, *args):
    nodes = pa.compile(f).program(*args).everywhere()
    return [node.primitive.name for node in nodes if node.primitive.name != "host_kernels"]


@pa.compile
def energy(x):
    xp = pa.namespace(x)
    return xp.sum(xp.sin(x) * x[::-1] + pa.relu(x))


def plain_energy(x):
    return np.sum(np.sin(x) * x[::-1] + np.maximum(x, 0))


SLOPE = np.cos(X) * X[::-1] + np.sin(X[::-1]) + 1


@pytest.mark.parametrize(
    ("f", "remedy"),
    [
        (lambda x: x if x[0] > 0 else -x, "xp.where"),
        (lambda x: float(x[0]), "namespace"),
        (lambda x: x[x > 1], "where"),
        (lambda x: pa.namespace(x).nonzero(x), "where"),
        (lambda x: np.sin(x), "namespace"),
        (lambda x: np.asarray(x), "namespace"),
        (lambda x: torch.sin(x), "namespace"),
        (lambda x: jax.numpy.sin(x), "namespace"),
        (lambda x: mx.sin(x), "namespace"),
    ],
)
def test_an_error_comes_from_the_users_line_with_the_remedy(f, remedy):
    line = f"{inspect.getfile(f)}:{f.__code__.co_firstlineno}"
    for device in "numpy", "torch:cpu":
        with pytest.raises(pa.TraceError) as caught:
            pa.compile(f)(pa.to_device(X, device))
        assert line in str(caught.value) and remedy in str(caught.value)


def test_arrays_on_two_devices_are_named():
    with pytest.raises(pa.DeviceError, match="'b' is on torch"):
        pa.compile(lambda a, b: a + b)(X, torch.ones(3))


def test_a_stand_in_that_is_kept_cannot_be_used():
    kept = []
    pa.compile(lambda x: kept.append(x * 2))(X)
    with pytest.raises(pa.TraceError, match="escaped"):
        kept[0] + 1


def test_dead_code_common_subexpressions_and_constants_are_gone():
    def f(x):
        xp = pa.namespace(x)
        xp.tan(x)
        return xp.sum(x) * xp.sum(x) * xp.exp(xp.ones(3))

    assert names(f, X) == ["sum", "multiply", "multiply"]


def test_an_elementwise_region_is_one_kernel():
    def f(x):
        xp = pa.namespace(x)
        return xp.tanh(x * 2 + 1) * xp.exp(-x) + 3

    for device in "numpy", "torch:cpu":
        x = pa.to_device(np.linspace(-2, 2, 10**5), device, dtype="float32")
        (node,) = pa.compile(f).program(x).nodes
        assert node.route.kind == "kernel"
        assert_close(pa.compile(f)(x), f(np.linspace(-2, 2, 10**5)), rtol=1e-5)


def test_an_index_is_checked_at_every_call_even_if_its_result_is_unused():
    table = np.eye(3, dtype=np.float32)
    for f in pa.embedding, lambda table, ids: (pa.embedding(table, ids), table)[1]:
        compiled = pa.compile(f)
        compiled(table, np.array([0, 2]))
        with pytest.raises(pa.PortarrError, match="3"):
            compiled(table, np.array([0, 3]))


@pytest.mark.parametrize("device", ["jax:cpu:0", "mlx"])
def test_an_index_that_cannot_be_read_gives_nan_or_an_error(device):
    table, ids = pa.to_device([np.eye(3, dtype=np.float32), np.int32([0, 3])], device)
    try:
        y = pa.to_device(pa.compile(pa.embedding)(table, ids), "numpy")
    except pa.PortarrError as error:
        assert "3" in str(error)
    else:
        assert_close(y, [[1, 0, 0], [np.nan] * 3])


def test_ten_thousand_nodes_need_no_recursion():
    def chain(x):
        for _ in range(5_000):
            x = x * 0.5 + 1
        return x

    assert_close(pa.compile(chain)(X), chain(X))


def test_operators_have_one_meaning(device):
    def f(x, n):
        xp = pa.namespace(x)
        return np.sqrt(2.0) * x, x[::-1], x * n, n / 2, xp.zeros(1), -7 % n, x.sum()

    (x, n), host = pa.to_device([X, np.int32([1, 2, 4])], device), np.array([1, 2, 4])
    found = pa.to_device(pa.compile(f)(x, n), "numpy")
    assert_close(found, f(X.astype(float), host))
    assert [y.dtype.name for y in found] == ["float32"] * 5 + ["int32", "float32"]
    grad = pa.compile(pa.value_and_grad(lambda x: (np.sqrt(2.0) * x).sum()))(x)[1]
    assert_close(grad, np.full(3, 2**0.5))


def test_a_new_array_is_float64_if_an_argument_is():
    f = pa.compile(lambda x: pa.namespace(x).ones(1))
    assert f(X.astype(float)).dtype == np.float64


def test_it_nests_in_compile_gradients_and_vmap(device):
    x = pa.to_device(X, device)
    assert_close(pa.compile(lambda x: 2 * energy(x))(x), 2 * plain_energy(X), rtol=1e-5)
    assert_close(pa.value_and_grad(energy)(x)[1], SLOPE, rtol=1e-5)
    batch = pa.to_device(np.stack([X, -X]), device)
    assert_close(pa.vmap(energy)(batch), [plain_energy(X), plain_energy(-X)], rtol=1e-5)


def test_it_works_under_each_backends_own_autodiff_and_jit():
    x = torch.tensor(X, requires_grad=True)
    energy(x).backward()
    found = [
        x.grad,
        torch.func.grad(energy)(torch.tensor(X)),
        jax.grad(energy)(jax.numpy.asarray(X)),
        jax.jit(jax.grad(energy))(X),
        jax.vmap(jax.grad(energy))(X[None])[0],
        mx.grad(energy)(mx.array(X)),
        mx.compile(mx.grad(energy))(mx.array(X)),
    ]
    assert_close(found, [SLOPE] * 7, rtol=1e-5)
    assert_close(
        torch.compile(energy, backend="eager")(torch.tensor(X)), plain_energy(X), rtol=1e-5
    )


def test_explain_record_and_strict_see_its_routes_at_every_call():
    @pa.op
    def unrouted(x):
        return x + 1

    quick = pa.compile(lambda a: pa.matmul(a, a))
    slow, a = pa.compile(lambda a: unrouted(pa.matmul(a, a))), np.eye(64)
    for _ in range(2):
        with pa.record() as calls, pa.strict():
            quick(a)
        assert [(call.op, call.kind, call.file) for call in calls][1:] == [
            ("matmul", "kernel", __file__),
            ("host_kernels", "kernel", __file__),
        ]
        assert pa.explain(slow, a).op == "unrouted"
        with pytest.raises(pa.FallbackError, match="unrouted"), pa.strict():
            slow(a)
        slow(a)


def test_its_program_prints_as_the_plan():
    text = str(pa.compile(energy.__wrapped__).program(X))
    assert "v0: float32[3]" in text and " = sin(v" in text and __file__ in text


def test_it_pickles_and_keeps_the_plain_function():
    assert_close(pickle.loads(pickle.dumps(pa.compile(pa.relu)))(-X), 0 * X)
    assert_close(energy.__wrapped__(X), plain_energy(X))


def test_strided_and_read_only_arguments_give_the_same_result():
    def f(x):
        return pa.gelu(x * 2 + 1) * x - pa.softmax(x) * 3

    compiled, x = pa.compile(f), np.random.default_rng(0).normal(size=(300, 600))
    frozen = np.broadcast_to(x[0, :300], (300, 300))
    for given in x[:, :300].copy(), x[:, ::2], x[::-1, :300].T, frozen:
        assert_close(compiled(given), f(given.copy()))


def test_an_int_that_the_dtype_cannot_hold_never_wraps(device):
    x = pa.to_device(np.array([1, 255], np.uint8), device)
    found = pa.compile(lambda x: [x < 256, x > 300, x == -1, -1 < x, x == 255])(x)  # noqa: SIM300
    expected = [[True, True], [False, False], [False, False], [True, True], [False, True]]
    assert [pa.to_device(y, "numpy").tolist() for y in found] == expected
    with pytest.raises(pa.ArgumentError, match="uint8 cannot hold 300"):
        pa.compile(lambda x: x + 300)(x)


def test_complex_numbers_that_differ_in_the_sign_of_a_zero_are_not_merged():
    def f(z):
        return z + 0j, z + complex(0, -0.0)

    z = np.array([complex(-1, -0.0)])
    signs = [np.signbit(y.imag).item() for y in pa.compile(f)(z)]
    assert signs == [np.signbit(y.imag).item() for y in f(z)] == [False, True]

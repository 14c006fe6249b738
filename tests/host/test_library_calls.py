"""Loops and branches stay in the list of kernels around nodes that have none."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import route
from portarr_conformance import assert_close
from portarr_ext.host.runtime.pauses import Pause
from portarr_ext.numpy import private

DEVICES = pytest.mark.parametrize("device", ["numpy", "torch:cpu"])
NODES = {
    "eigh": lambda xp, a: xp.linalg.eigh(a + a.mT)[1] ** 2,
    "svd": lambda xp, a: xp.linalg.svd(xp.flip(a, axis=0))[0] ** 2,
    "qr": lambda xp, a: xp.linalg.qr(a.mT[:, :3], mode="complete")[0],
    "complex": lambda xp, a: xp.imag(xp.linalg.inv(a + 1j)),
    "pinv": lambda xp, a: xp.linalg.pinv(a + 9 * xp.eye(4, dtype=a.dtype)),
    "broadcast": lambda xp, a: xp.linalg.svdvals(xp.broadcast_to(a[1], (4, 4))),
    "callback": lambda xp, a: pa.callback(lambda x: x[[1, 0, 3, 2]], a, like=a),
}


def _matrices(device, steps=5):
    return pa.to_device(np.random.default_rng(0).normal(size=(steps, 4, 4)), device)


def _is_one_call(f, *args):
    program = f.program(*args)
    inside = {node.primitive.name for node in program.everywhere()}
    return [x.primitive.name for x in program.nodes] == [
        "host_kernels"
    ] and "library_call" in inside


@DEVICES
@pytest.mark.parametrize("name", NODES)
def test_a_scan_is_one_call_around_any_node(name, device):
    def f(xs):
        xp = pa.namespace(xs)
        return pa.scan(lambda c, x: (c / 2 + NODES[name](xp, c + x), NODES[name](xp, x)), xs[0], xs)

    compiled, xs = pa.compile(f), _matrices(device)
    assert_close(compiled(xs), f(xs), rtol=1e-9, atol=1e-9)
    assert _is_one_call(compiled, xs)


@DEVICES
def test_a_gradient_goes_through_calls_in_a_branch_in_a_loop(device):
    def loss(xs):
        xp = pa.namespace(xs)

        def step(c, x):
            def largest():
                return xp.linalg.eigvalsh(c * x @ x.mT)[-1] / 9

            return pa.cond(x[0, 0] > 0, largest, lambda: c + 1), ()

        return pa.scan(step, xs[0, 0, 0] ** 2, xs)[0]

    f, xs = pa.value_and_grad(loss), _matrices(device, 8)
    assert_close((compiled := pa.compile(f))(xs), f(xs), rtol=1e-9, atol=1e-9)
    assert _is_one_call(compiled, xs)


@DEVICES
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "bool"])
def test_a_call_gets_each_dtype(dtype, device):
    def f(xs):
        def step(c, x):
            wide = pa.namespace(x).astype(x, c.dtype)
            return c + pa.callback(abs, wide, like=wide), pa.callback(lambda x: x.T, x, like=x)

        return pa.scan(step, pa.to_device(np.zeros((4, 4), np.float32), device), xs)

    xp = pa.namespace(xs := _matrices(device))
    xs = xp.astype(4 * xs, pa.to_device(np.zeros(1, dtype), device).dtype)
    assert_close(pa.compile(f)(xs), f(xs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5, 3), "float32"), ((2, 3, 4), "float64"), ((3, 1, 2), "float64"), ((2, 1), "float32")],
)
def test_numpys_own_functions_are_called_without_python(shape, dtype, monkeypatch):
    def spectra(a):
        thin, gram = pa.linalg.svd(a, full_matrices=False), a[..., :size, :size]
        values = pa.linalg.svdvals(a), pa.linalg.eigvalsh(gram)
        return *pa.linalg.svd(a), *thin, *pa.linalg.eigh(gram), *values

    def f(xs):
        return pa.scan(lambda c, a: (c, spectra(a)), (), xs)[1]

    xs, size = np.random.default_rng(0).normal(size=(3, *shape)).astype(dtype), min(shape[-2:])
    expected = f(xs)
    if private.linalg_function("svd", "(m,n)->(p)"):  # from NumPy 2.1
        monkeypatch.setattr(Pause, "linked", lambda *_: None)
    assert_close(pa.compile(f)(xs), expected, rtol=0, atol=0)


def test_an_error_names_its_line_and_the_next_call_works():
    @pa.compile
    def f(xs):
        return pa.scan(lambda c, x: (c + pa.linalg.svdvals(x), ()), xs[0, 0], xs)[0]

    expected = f(xs := _matrices("numpy"))
    with pytest.raises(np.linalg.LinAlgError, match="converge") as caught:
        f(np.where(np.arange(5)[:, None, None] == 3, np.nan, xs))
    assert "svdvals from" in caught.value.__notes__[0] and __file__ in caught.value.__notes__[0]
    assert_close(f(xs), expected, rtol=0, atol=0)


def test_effects_keep_their_order_in_and_around_a_loop():
    seen = []

    @pa.compile
    def f(xs):
        pa.callback(seen.append, xs[0] - 1)
        total = pa.scan(lambda c, x: (c + x, pa.callback(seen.append, x)), xs[0], xs)[0]
        pa.callback(seen.append, xs[0] + 9)
        return total

    assert f(np.arange(3.0)) == 3 and seen == [-1, 0, 1, 2, 9]


def test_a_route_may_keep_its_argument():
    kept = []

    @pa.op
    def doubled(x):
        return 2 * x

    @route(doubled, "numpy")
    def keeping(x):
        kept.append(x)
        return 2 * x

    f = pa.compile(lambda x: pa.scan(lambda c, _: (doubled(c + 1), ()), x, length=3)[0])
    assert f(np.zeros(2))[0] == 14 and [x[0] for x in kept] == [1, 3, 7]


def test_a_call_may_enter_the_same_program_from_any_thread():
    @pa.compile
    def depth(n, x):
        def deeper(c):
            return pa.callback(depth, n - 1, c, like=c) + 1

        return pa.scan(
            lambda c, _: (pa.cond(n > 0, lambda: deeper(c), lambda: c), ()), x, length=2
        )[0]

    x = np.zeros(1 << 17)
    with ThreadPoolExecutor(3) as pool:
        found = [*pool.map(lambda n: depth(np.array(n), x), [1, 2, 3, 3, 2, 1])]
    assert [{*y} for y in found] == [{2}, {6}, {14}, {14}, {6}, {2}]


def test_ctrl_c_ends_an_endless_loop_of_calls():
    @pa.compile
    def f(a, end):
        return pa.while_loop(
            lambda a: a[0, 0] != end, lambda a: abs(pa.linalg.qr(a[:, :1], mode="complete")[0]), a
        )

    assert f(-np.eye(2), np.array(1.0))[1, 1] == 1
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        f(-np.eye(2), np.array(5.0))
    assert f(-np.eye(2), np.array(1.0))[1, 1] == 1


@DEVICES
@pytest.mark.parametrize("powers", [[1, -1, 3], [-1, -2, -3]])
def test_an_example_that_skips_a_negative_power_raises_nothing(powers, device):
    def branch(n):
        return pa.cond(n >= 0, lambda: 2**n, lambda: 0 * n)

    def loop(n):
        return pa.while_loop(
            lambda c: c[0] >= 0, lambda c: (c[0] - 1, c[1] + 2 ** c[0]), (n, 0 * n)
        )

    given = pa.to_device(np.array(powers, np.int32), device)
    for transform in pa.vmap, lambda f: pa.compile(pa.vmap(f)):
        assert_close(transform(branch)(given), [2**n if n >= 0 else 0 for n in powers])
        assert_close(transform(loop)(given)[1], [sum(2**k for k in range(n + 1)) for n in powers])


def test_a_loop_of_no_steps_raises_for_no_negative_power():
    @pa.compile
    def grown(x, power):
        return pa.while_loop(lambda c: c < 10, lambda c: c + 2**power, x)

    assert grown(np.array(10), np.array(-1)) == 10
    assert grown(np.array(1), np.array(2)) == 13
    with pytest.raises(ValueError, match="a power of 0 or more"):
        grown(np.array(1), np.array(-1))

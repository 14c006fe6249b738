"""`scan`, `while_loop` and `cond`: plain, compiled, differentiated and batched."""

import jax
import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

W, XS = np.float32([0.5, -0.3]), np.float32([[1, 2], [0.5, -1], [2, 0.1]])


def recurrent(scan, w, xs, reverse=False):
    def step(carry, x):
        h = pa.namespace(x).tanh(carry["h"] * w + x)
        return {"h": h, "n": carry["n"] + 1}, (h * carry["n"], None)

    carry, (ys, _) = scan(step, {"h": w, "n": 1}, xs, reverse=reverse)
    xp = pa.namespace(ys)
    return xp.sum(carry["h"] * carry["n"]) + xp.sum(ys * ys)


def newton(x, max_steps=30):
    """The square root of a 0-d `x`."""
    going = lambda y: abs(y * y - x) > 1e-5 * x  # noqa: E731
    return pa.while_loop(going, lambda y: (y + x / y) / 2, x, max_steps=max_steps)


def root_or_square(x):
    return pa.cond(x > 0, lambda x: pa.namespace(x).sqrt(x), lambda x: x * x, x)


def slope(f):
    return lambda *args: pa.value_and_grad(f)(*args)[1]


@pytest.fixture(params=["plain", "compiled"])
def run(request):
    return pa.compile if request.param == "compiled" else lambda f: f


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_and_its_gradient_are_jaxs(device, run, reverse):
    expected = jax.jit(jax.value_and_grad(lambda p: recurrent(jax.lax.scan, *p, reverse)))((W, XS))
    f = run(pa.value_and_grad(lambda p: recurrent(pa.scan, *p, reverse)))
    assert_close(f(pa.to_device((W, XS), device)), expected, rtol=1e-4)


def test_scan_nests_with_hessians_and_vmap(run):
    ours, theirs = (lambda w, xs, s=scan: recurrent(s, w, xs) for scan in (pa.scan, jax.lax.scan))
    batch = np.stack([XS, -XS / 2])
    expected = jax.jit(jax.vmap(jax.hessian(theirs), (None, 0)))(W, batch)
    hessians = pa.vmap(pa.jacobian(pa.jacobian(ours)), (None, 0))
    assert_close(run(hessians)(W, batch), expected, rtol=1e-4, atol=1e-5)


def test_the_body_of_a_scan_is_captured_once_whatever_its_length():
    calls = []

    def step(x, _):
        calls.append(None)
        return x + 1, x

    last, ys = pa.compile(lambda x: pa.scan(step, x, length=5000))(np.zeros(()))
    assert (len(calls), last) == (1, 5000)
    assert_close(ys, np.arange(5000.0))


def test_a_scan_of_no_steps_has_empty_results(run):
    last, ys = run(lambda w, xs: pa.scan(lambda c, x: (c + x, c * x), w, xs))(W, XS[:0])
    assert_close(last, W)
    assert ys.shape == (0, 2)


def test_a_carry_keeps_its_ties(run):
    def f(w):
        return pa.scan(lambda c, _: (pa.fmap(lambda x: x * 2, c), None), [w, w], length=3)[0]

    a, b = run(f)(W)
    assert a is b
    assert_close(a, 8 * W)


def test_while_loop_and_its_gradient(device, run):
    found = run(pa.value_and_grad(newton))(pa.to_device(np.array(9, np.float32), device))
    assert_close(found, (3.0, 1 / 6), rtol=1e-4)


def test_while_loop_stops_at_its_bound(run):
    assert_close(run(lambda x: newton(x, 1))(np.array(9.0)), 5.0)


def test_a_compiled_gradient_of_a_loop_needs_a_bound():
    with pytest.raises(pa.GradientError, match="max_steps"):
        pa.compile(slope(lambda x: newton(x, None)))(np.array(9.0))


def test_each_example_of_a_batch_takes_its_own_number_of_steps(device, run):
    x = np.float32([1, 9, 400])
    found = run(pa.vmap(pa.value_and_grad(newton)))(pa.to_device(x, device))
    assert_close(found, (x**0.5, [1, 1 / 6, 1 / 40]), rtol=1e-4)


def test_the_branch_that_is_not_taken_gives_no_nan(device, run):
    x = pa.to_device(np.float32([4, -3]), device)
    assert_close([run(slope(root_or_square))(x[i, ...]) for i in (0, 1)], [0.25, -6.0])
    assert_close(run(pa.vmap(slope(root_or_square)))(x), [0.25, -6.0])
    total = lambda x: pa.namespace(x).sum(pa.vmap(root_or_square)(x))  # noqa: E731
    assert_close(run(slope(total))(x), [0.25, -6.0])


def test_the_branch_that_is_not_taken_raises_nothing(run):
    def f(i, table):
        return pa.cond(i < 3, lambda: pa.embedding(table, i), lambda: table[0] * 0)

    assert_close(run(pa.vmap(f, (0, None)))(np.array([1, 7]), XS), XS[1] * [[1], [0]])


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda x: pa.scan(lambda c, y: (c[:1], y), x, x), pa.TraceError, "shape and dtype"),
        (lambda x: pa.scan(lambda c, y: ([c], y), x, x), pa.TraceError, "one structure"),
        (lambda x: pa.scan(lambda c, y: c, x, x), pa.ArgumentTypeError, "carry, y"),
        (lambda x: pa.scan(lambda c, y: (c, y), x, {"a": x, "b": x[:1]}), pa.ArgumentError, "'b'"),
        (lambda x: pa.scan(lambda c, y: (c, y), x), pa.ArgumentError, "length"),
        (lambda x: pa.while_loop(lambda c: c > 0, abs, x), pa.ArgumentTypeError, "xp.any"),
        (lambda x: pa.cond(x[0] > 0, lambda: x, lambda: x[:1]), pa.TraceError, "shape and dtype"),
    ],
)
def test_bad_control_flow_is_refused(f, error, words):
    with pytest.raises(error, match=words):
        pa.compile(f)(W)


def test_a_scans_gradient_keeps_only_the_costly_values_that_it_reads():
    def loss(w, x):
        xp = pa.namespace(x)
        return xp.sum(pa.scan(lambda h, _: (h + xp.tanh(h @ w), xp.exp(h)), x, length=5)[0])

    w = XS[:2] / 4
    forward, back = [
        n for n in pa.compile(slope(loss)).program(w, XS).everywhere() if n.primitive.name == "scan"
    ]
    assert [y.type.shape for y in forward.results] == [(3, 2), (5, 3, 2), (5, 3, 2)]
    assert not any("tanh" in node.primitive.name for node in back.primitive.bodies[0].nodes)
    assert_close(pa.compile(slope(loss))(w, XS), slope(loss)(w, XS), rtol=1e-5)


def test_a_plain_scan_truncates_no_number_that_it_stacks_with_arrays():
    def ys(first):
        return pa.scan(lambda i, _: (i + 1, 0.5 if i else first), 0, length=2)[1]

    assert_close(ys(np.array(1.0)), [1, 0.5])
    with pytest.raises(pa.PortarrError, match="give y one dtype at every step"):
        ys(np.array(1))


@pytest.mark.parametrize("steps", range(1, 9))
def test_numpy_scalars_are_each_stacked_in_their_own_array(steps):
    xs = np.arange(2.0 * steps).reshape(steps, 2)
    ys = pa.scan(lambda c, x: (c, [x[0] + k for k in range(6)]), (), xs)[1]
    assert_close(ys, [xs[:, 0] + k for k in range(6)], rtol=0, atol=0)

"""The kernels of a long loop, merged, give the very bits that they give apart."""

import math

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.checks import normal
from portarr_conformance.random_programs import check
from portarr_conformance.test_random_programs import seeds
from portarr_ext.host import merge, target


@pytest.fixture
def lengths(monkeypatch):
    """For each script that is built, how many steps it has before and after merging."""
    found = []

    def merged(placed):
        after = merge.merged(placed)
        found.append((len(placed.steps), len(after.steps)))
        return after

    monkeypatch.setattr(target, "merged", merged)
    return found


@pytest.mark.parametrize("seed", seeds(3))
def test_a_random_program_as_the_body_of_a_loop(seed, monkeypatch):
    source = check.program(seed, pa.Device("numpy").dtypes)

    def in_a_loop():
        f = check.compiled(source)
        looped = pa.compile(lambda *args: pa.scan(lambda n, _: (n, f(*args)), 0, length=32)[1])
        return [y.tobytes() for y in pa.leaves(looped(*check.arguments_on("numpy", source)))]

    found = in_a_loop()
    monkeypatch.setattr(merge, "_LONG", math.inf)
    assert found == in_a_loop()


def test_branches_inner_loops_and_solves_in_a_long_loop(lengths):
    def run(x, a, ids):
        xp = pa.namespace(x)

        def step(x, i):
            x = pa.cond(x[0] > 0, lambda: xp.linalg.solve(a, x), lambda: xp.stack([*x][::-1]))
            x = pa.while_loop(lambda x: xp.sum(x * x) > 1, lambda x: x / 2, x + a[i])
            return x, xp.linalg.det(a * x)

        return pa.scan(step, x, ids)

    x, a, ids = normal(3), normal(3, 3) + 3 * np.eye(3, dtype="f"), np.arange(40) % 3
    f = pa.compile(run)
    assert_close(f(x, a, ids), run(x, a, ids), atol=1e-4)
    ((before, after),) = lengths
    assert after <= before - 8
    with pytest.raises(IndexError, match="3"):
        f(x, a, ids + (np.arange(40) == 38))
    with pytest.raises(np.linalg.LinAlgError):
        f(abs(x), 0 * a, ids)


@pytest.mark.parametrize(("length", "merges"), [(3, False), (500, True)])
def test_only_a_long_loop_has_kernels_of_its_own(lengths, length, merges):
    def run(x):
        def step(x, _):
            return pa.namespace(x).stack([x[1], x[2], x[0] * 0.5 + 1]), None

        return pa.scan(step, x, length=length)[0]

    assert_close(pa.compile(run)(x := normal(3)), run(x))
    ((before, after),) = lengths
    assert (after < before) == merges


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [32, 3001])
def test_a_loop_that_is_one_kernel_goes_on_where_it_left_off(length, reverse):
    def run(a, b, rate, xs):
        def step(carry, x):
            (a, b), xp = carry, pa.namespace(x)
            return (b, a * xp.exp(-rate) + x), (a > 0, xp.astype(b, xp.float16))

        last, ys = pa.scan(step, (a, b), xs, reverse=reverse)
        return last, ys, pa.while_loop(lambda n: n < length, lambda n: n + rate, 0 * rate)

    args = np.array(1.0), np.array(-2.0), np.array(0.5), normal(length).astype(float)
    assert_close(pa.compile(run)(*args), run(*args), atol=1e-9)

"""Every function of the standard, and every operation: compiled, batched, differentiated twice."""

import functools

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close
from portarr_conformance.cases_standard import SIZED_BY_VALUES
from portarr_conformance.gradients import as_loss, inputs, magnitude
from portarr_conformance.test_standard import (
    EVERYTHING,
    check_values,
    computed,
    generic_bodies,
    given,
    gradients,
)

STATIC = [name for name in EVERYTHING if name not in SIZED_BY_VALUES]
OPERATIONS = [name for name in STATIC if name.startswith("portarr.")]


def gradient(name, arrays):
    return pa.value_and_grad(as_loss(EVERYTHING[name][0]))(arrays)[1]


def direction(name):
    return [x - 0.5 for x in inputs(EVERYTHING[name][1], seed=1)]


@functools.cache
def curvatures(name, step=1e-5):
    """The Hessian times `direction`, by central differences of the gradient."""
    pairs = list(zip(inputs(EVERYTHING[name][1]), direction(name), strict=True))
    with generic_bodies():
        after, before = (
            gradient(name, [np.asarray(x + side * dx) for x, dx in pairs]) for side in (step, -step)
        )
    return [(a - b) / (2 * step) for a, b in zip(after, before, strict=True)]


def examples(name):
    """For each argument, a batch of two."""
    batch = (inputs(EVERYTHING[name][1], seed) for seed in (0, 2))
    return [np.stack(own) for own in zip(*batch, strict=True)]


def looped(name):
    with generic_bodies():
        rows = [computed(name, [x[i, ...] for x in examples(name)]) for i in range(2)]
    return [np.stack(column) for column in zip(*rows, strict=True)]


def assert_near(found, expected):
    assert_close(found, expected, rtol=1e-3, atol=2e-4 * magnitude(expected))


def on(device, arrays):
    return pa.to_device([*map(np.asarray, arrays)], device, dtype="float32")


@pytest.mark.parametrize("name", STATIC)
def test_one_program_has_values_two_derivatives_and_a_batch(device, name):
    @pa.compile
    def program(arrays, dxs, batch):
        first, second = pa.jvp(functools.partial(gradient, name), arrays, dxs)
        mapped = pa.vmap(functools.partial(computed, name))(batch)
        return computed(name, arrays), first, second, mapped

    others = on(device, direction(name)), on(device, examples(name))
    values, first, second, mapped = program(given(name, device), *others)
    check_values(values, name, device)
    assert_near(first, gradients(name))
    assert_near(second, curvatures(name))
    assert_close(mapped, looped(name), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_has_a_second_derivative_under_the_backends_own_autodiff(device, name):
    def slope(arrays):
        pairs = zip(gradient(name, arrays), on(device, direction(name)), strict=True)
        return (
            sum(pa.namespace(g).sum(g * dx) for g, dx in pairs)
            + 0 * arrays[0][(0,) * arrays[0].ndim]
        )

    assert_near(pa.value_and_grad(slope)(given(name, device))[1], curvatures(name))


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_batch_of_an_operation_keeps_the_routes_of_one_example(device, name):
    def generic(f, arrays):
        with pa.record() as calls:
            y = f(arrays)
        return y, {call.op for call in calls if call.kind == "generic"}

    one = functools.partial(computed, name)
    mapped, slow = generic(pa.vmap(one), on(device, examples(name)))
    assert_close(mapped, looped(name), rtol=1e-3, atol=1e-4)
    # A batch may use another operation, for which a device with few routes need not have one.
    assert not slow or generic(one, given(name, device))[1]

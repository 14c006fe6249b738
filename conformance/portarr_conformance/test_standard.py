"""Every function of the standard, and every operation: values, dtypes and gradients."""

import functools
from unittest.mock import patch

import pytest

import portarr as pa
from portarr.dispatch.arrays import scope_of
from portarr.dispatch.op import Op, built_in
from portarr.dispatch.primitive import PRIMITIVES
from portarr.grad.tape import TAPED, Tape
from portarr.plugin import INEXACT, dtype_of
from portarr.standard.creation import ON_A_SITE
from portarr.standard.operands import FUNCTIONS
from portarr_conformance import assert_close
from portarr_conformance.cases_operations import OPERATIONS
from portarr_conformance.cases_standard import CASES, SIZED_BY_VALUES
from portarr_conformance.gradients import (
    as_loss,
    check_gradient,
    finite_differences,
    inputs,
    results,
)
from portarr_conformance.runners import in_one_piece

STANDARD = CASES | SIZED_BY_VALUES
EVERYTHING = STANDARD | {f"portarr.{name}": case for name, case in OPERATIONS.items()}
_NARROW = {"float64": "float32", "complex128": "complex64"}


def generic_bodies():
    """A context in which operations take no route, so that an oracle is plain NumPy."""
    return patch.object(Op, "choose", lambda op, *call: op.generic)


def computed(name, arrays):
    with scope_of(arrays[0]):
        return results(EVERYTHING[name][0](pa.namespace(*arrays), *arrays))


@functools.cache
def values(name):
    with generic_bodies():
        return computed(name, inputs(EVERYTHING[name][1]))


@functools.cache
def gradients(name):
    function, shapes = EVERYTHING[name]
    with generic_bodies():
        return finite_differences(as_loss(function), inputs(shapes))


def check_values(found, name, device):
    """Results of float32 arrays against NumPy's of float64 ones."""
    assert_close(found, values(name), rtol=1e-4, atol=2e-5)
    for y, wanted in zip(found, map(dtype_of, values(name)), strict=True):
        assert pa.device_of(y) == device
        if wanted in INEXACT or wanted == "bool":
            assert dtype_of(y) == _NARROW.get(wanted, wanted)
        else:  # the width of an index is the library's to choose
            assert dtype_of(y) in (wanted, "int32")


def given(name, device, dtype="float32"):
    return pa.to_device(inputs(EVERYTHING[name][1]), device, dtype=dtype)


# Indexing is the array class's own, unless the array is a stand-in.
@pytest.mark.parametrize("name", [name for name in STANDARD if not name.startswith("index")])
def test_values(device, name):
    check_values(computed(name, given(name, device)), name, device)


@pytest.mark.parametrize("name", EVERYTHING)
def test_gradients(device, name):
    def gradient(loss):
        def of_arrays(arrays):
            return pa.value_and_grad(loss)(arrays)[1]

        return of_arrays if name in SIZED_BY_VALUES else in_one_piece(of_arrays, device)

    check_gradient(gradient, gradients(name), EVERYTHING[name], device)


def test_every_function_and_operation_has_a_case():
    assert {*FUNCTIONS, *ON_A_SITE} - {name.split()[0] for name in STANDARD} == {"from_dlpack"}
    named = {name for case in OPERATIONS for name in case.split()[0].split(",")}
    assert {name for name in built_in if not name.endswith("_grad")} <= named


def test_the_cases_reach_every_rule_of_the_table():
    reached, apply = set(), Tape.apply

    def noting(tape, primitive, args):
        reached.add(primitive.name)
        return apply(tape, primitive, args)

    with patch.object(Tape, "apply", noting):
        for name in STANDARD:
            TAPED.vjp(functools.partial(computed, name), inputs(STANDARD[name][1]))
    ruled = {name for name, primitive in PRIMITIVES.items() if primitive.pullbacks}
    in_other_tests = {"lu", "materialise", "move", "replace", "solve_triangular"}
    assert ruled - reached == in_other_tests

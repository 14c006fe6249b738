"""The gradients of the standard's functions and of portarr's operations, by finite differences."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

import portarr as pa
from portarr.dispatch.op import built_in
from portarr.plugin import Array, Host, constant, dtype_of
from portarr_conformance import assert_close
from portarr_conformance.oracles_grad import CASES, Case, as_loss, finite_differences, ids, inputs

IMAGE, HEADS = (1, 2, 4, 3), (1, 2, 3, 2)
_SEEN = [[True, False, True], [False, False, False], [True, True, False]]


def _on(function: Callable[..., Array], *args: Any, **options: Any) -> Callable[..., Array]:
    return lambda xp, *arrays: function(*arrays, *args, **options)


OPERATIONS: dict[str, Case] = {
    "matmul": (_on(pa.matmul), [(2, 2, 3), (3, 2)]),
    "batched_matmul": (
        _on(pa.batched_matmul, transpose_b=True, alpha=0.5, beta=2),
        [(2, 2, 3), (1, 2, 3), (2,)],
    ),
    "linear": (_on(pa.linear), [(2, 2, 3), (2, 3), (2,)]),
    "relu": (lambda xp, x: pa.relu(x - 0.5), [IMAGE]),
    "gelu": (lambda xp, x: pa.gelu(x - 0.5) + pa.gelu(x, approximate=True), [IMAGE]),
    "softmax": (_on(pa.softmax, 1), [IMAGE]),
    "log_softmax": (_on(pa.log_softmax, 1), [IMAGE]),
    "layer_norm": (_on(pa.layer_norm), [IMAGE, (3,), (3,)]),
    "embedding": (lambda xp, table: pa.embedding(table, ids(table, [[2, 0], [2, 2]])), [(4, 3)]),
    "cross_entropy": (lambda xp, x: pa.cross_entropy(x, ids(x, [2, 0, 2, 1])), [(4, 3)]),
    "cross_entropy of probabilities": (_on(pa.cross_entropy, reduction="none"), [(4, 3), (4, 3)]),
    "attention": (
        lambda xp, q, k, v: pa.attention(q, k, v, mask=constant(_SEEN, q, "bool")),
        [HEADS, HEADS, HEADS],
    ),
    "attention with an added mask": (
        lambda xp, q, k, v, mask: pa.attention(q, k, v, mask=mask, causal=True),
        [HEADS, (1, 1, 3, 2), (1, 1, 3, 2), (3, 3)],
    ),
    "conv": (_on(pa.conv, stride=(2, 1), padding=1), [IMAGE, (2, 2, 2, 2), (2,)]),
    "max_pool": (_on(pa.max_pool, 2, stride=1), [IMAGE]),
    "avg_pool": (_on(pa.avg_pool, 2, stride=1), [IMAGE]),
    "lp_pool": (_on(pa.lp_pool, 2, stride=1, p=3), [IMAGE]),
    "adaptive_max_pool": (_on(pa.adaptive_max_pool, (2, 2)), [IMAGE]),
    "adaptive_avg_pool": (_on(pa.adaptive_avg_pool, (2, 2)), [IMAGE]),
}

# A backend with autodiff of its own does not use the tape's rules, and may compile each function.
_SAMPLE = ["index by an array", "matmul by a matrix"]


@functools.cache
def _expected(case: str, operation: bool) -> list[Host]:
    function, shapes = (OPERATIONS if operation else CASES)[case]
    with pytest.MonkeyPatch.context() as patch:
        for each in built_in.values():  # so that the oracle is plain NumPy
            patch.setattr(each, "_choose", lambda *_, generic=each.generic: generic)
        return finite_differences(as_loss(function), inputs(shapes))


def _check(device: pa.Device, case: str, operation: bool) -> None:
    function, shapes = (OPERATIONS if operation else CASES)[case]
    loss, arrays = as_loss(function), pa.to_device(inputs(shapes), device, dtype="float32")
    value, grads = pa.value_and_grad(loss)(arrays)
    assert {(pa.device_of(x), dtype_of(x)) for x in (value, *grads)} == {(device, "float32")}
    assert_close(grads, _expected(case, operation), rtol=2e-4, atol=2e-5, note=case)


def test_the_standards_functions(device: pa.Device) -> None:
    x = pa.to_device(np.ones((), np.float32), device)
    (_, on_tape), _ = pa.value_and_grad(
        lambda y: (y, pa.namespace(y) is not pa.namespace(x)), has_aux=True
    )(x)
    faults, lacking = {}, []
    for case in CASES if on_tape else _SAMPLE:
        function, shapes = CASES[case]
        try:
            function(pa.namespace(x), *pa.adapt(inputs(shapes), x))
        except (AttributeError, NotImplementedError, TypeError):
            lacking.append(case)  # the library cannot compute it even with no gradient
            continue
        try:
            _check(device, case, False)
        except Exception as error:
            faults[case] = repr(error)
    assert not faults, "\n".join(f"{case}: {fault}" for case, fault in faults.items())
    assert not lacking or device != "numpy", lacking
    if lacking:
        warnings.warn(
            f"{device} cannot compute these, so they went unchecked: {lacking}", stacklevel=1
        )


@pytest.mark.parametrize("case", OPERATIONS)
def test_operations(device: pa.Device, case: str) -> None:
    _check(device, case, True)


def test_every_operation_has_a_case() -> None:
    assert {name for name in built_in if not name.endswith("_grad")} <= OPERATIONS.keys()

import enum
import threading
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close, each_route

ONES = np.ones(2, np.float32)
NAN, INF = np.nan, np.inf


class Mode(enum.Enum):
    TRAIN = 1
    TEST = 2


@dataclass
class Model:
    w: np.ndarray
    name: str = "tiny"
    lock: object = field(default_factory=threading.Lock)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (np.float32([0.1, NAN, INF, -INF]), np.array([0.1, NAN, INF, -INF])),
        (np.float32([[1, 2]]), [[1, 2]]),
        (np.array(0.1, np.float32), 0.1),
        (np.float32(0.1), np.array(0.1)),
        (np.array([0.1], ml_dtypes.bfloat16), [0.1]),
        (np.complex64([0.1j]), [0.1j]),
        (np.array([True, False]), [1, 0]),
        (np.array([1, 2], ">i4"), np.uint8([1, 2])),
        (np.zeros((0, 2)), np.zeros((0, 2))),
        ((ONES, None, "a"), [ONES, None, "a"]),
        ({"a": ONES, "b": 2}, {"b": 2.0, "a": ONES}),
        (Model(ONES), Model(ONES.copy())),
        (Model(ONES), {"w": ONES}),
        (np.array(["a", "b"]), np.array(["a", "b"])),
    ],
)
def test_what_is_close(actual, expected):
    assert_close(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ({"a": [ONES]}, {"a": [[1, 1.5]]}, r"'a.0': 1 of 2 values .* at \(1,\): 1.0, expected 1.5"),
        (np.array([1 + 1e-8]), [1], "1 of 1"),
        (ONES, [1, NAN], "expected nan"),
        (np.float32([NAN, 5]), [1, 1], r"2 of 2 .* at \(0,\): nan"),
        (np.float32([INF]), [-INF], "expected -inf"),
        (ONES, [1, INF], "expected inf"),
        (ONES, [1, 1 + 1j], "1 of 2"),
        (np.int64([2**60 + 1]), np.int64([2**60]), "1 of 1"),
        (np.array(1, np.uint8), np.array(2, np.uint8), "1 of 1"),
        (np.array([True]), [False], "1 of 1"),
        (ONES, 1.0, r"shape \(2,\), expected \(\)"),
        (np.float32(1), np.float32(2), "the root"),
        (1.0, 2.0, "the root"),
        ([1, 2], [1, 3], "'1'"),
        ({"a": ONES}, {"a": None}, "'a': an array of shape .2,., expected None"),
        ({"a": None}, {"a": ONES}, "'a': None, expected an array"),
        ({"a": {"b": ONES}}, {"a": None}, "'a': a dict, expected None"),
        ({"a": ONES}, {}, "expected nothing"),
        ([ONES], [ONES, ONES], "'1': nothing"),
        ({}, ONES, "a dict, expected an array"),
        (Model(ONES), Model(ONES, "other"), "'name': 'tiny', expected 'other'"),
        (Model(ONES), {}, "'w'"),
        ([Mode.TRAIN], [Mode.TEST], "'0"),
        ([int], [float], "'0'"),
        ([ONES] * 12, [2 * ONES] * 12, "'9': .*\nand 2 more$"),
    ],
)
def test_what_is_not(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected)


def test_tolerances_can_be_set():
    assert_close(ONES, 1.05 * ONES, rtol=0.1)
    assert_close(np.uint8([1]), np.uint8([2]), atol=1)
    with pytest.raises(AssertionError, match=r"(?s)rtol=0, atol=0.*third route"):
        assert_close(ONES, ONES + 2e-7, rtol=0, atol=0, note="third route")
    with pytest.raises(pa.ArgumentError, match="rtol"):
        assert_close(ONES, ONES, rtol=NAN)


@pytest.mark.parametrize(
    ("check", "make", "message"),
    [
        ("check_dtype", lambda: [np.ones(2)] * 2, "has dtype float64, expected float32"),
        ("check_device", lambda: pa.to_device([ONES, ONES], "toygpu"), "is on toygpu:0"),
        ("check_ties", lambda: [ONES, ONES.copy()], r"are \[\], expected \[\['0', '1'\]\]"),
    ],
)
def test_further_checks_are_asked_for(check, make, message):
    assert_close(make(), [ONES, ONES])
    assert_close(make(), make(), **{check: True})
    with pytest.raises(AssertionError, match=message):
        assert_close(make(), [ONES, ONES], **{check: True})


def test_cycles_end_and_are_compared():
    a, b = {"w": ONES}, {"w": 2 * ONES}
    a["self"], b["self"] = a, b
    assert_close(a, a)
    with pytest.raises(AssertionError, match="'w'"):
        assert_close(a, b)


def test_each_route_takes_every_route_and_puts_them_back_after_a_failure():
    @pa.op
    def which(x):
        return "generic"

    which.register("numpy")(lambda x: "first")
    which.register("numpy", kind="kernel", declines=lambda x: x.size > 2 and "big")(lambda x: "2nd")
    assert [which(ONES) for _ in each_route(which, "numpy")] == ["2nd", "first", "generic"]
    assert [which(np.ones(3)) for _ in each_route(which, "numpy")][:2] == ["generic", "first"]
    with pytest.raises(KeyError):
        for route in each_route(which, "numpy"):
            raise KeyError(route)
    assert (which(ONES), which(np.ones(3))) == ("2nd", "first")

"""What fills the gaps of an older MLX, against NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from portarr_conformance import assert_close
from portarr_ext.mlx import core, linalg

X = np.float32([[-0.5, 0.25, 0.0], [0.75, -0.125, 0.5]])
INTS = np.int32([1, 6])

CALLS = [
    *((name, (X,), {}) for name in ("acos", "asin", "atan", "asinh", "atanh", "asarray", "flip")),
    *((name, (X, X[::-1].copy()), {}) for name in ("atan2", "logical_xor")),
    *((name, (INTS, INTS), {}) for name in ("pow", "bitwise_left_shift", "bitwise_right_shift")),
    ("acosh", (X + 2,), {}),
    ("trunc", (3 * X,), {}),
    ("flip", (X,), {"axis": -1}),
]


@pytest.mark.parametrize(("name", "args", "options"), CALLS)
def test_a_function_of_arrays(name, args, options):
    found = core._FILLS[name](*map(mx.array, args), **options)
    expected = getattr(np, name)(*args, **options)
    assert_close(found, expected)


def test_dtypes():
    fills = core._FILLS
    assert fills["result_type"](mx.ones(1, mx.int8), mx.uint8) == mx.int16
    assert fills["can_cast"](mx.int8, mx.int16) and not fills["can_cast"](mx.int16, mx.int8)
    assert fills["isdtype"](mx.bfloat16, (mx.int8, "real floating"))
    assert not fills["isdtype"](mx.bool_, "numeric")
    info = fills["__array_namespace_info__"]()
    assert info.dtypes(kind="real floating") == {"float32": mx.float32, "float64": mx.float64}


def test_an_import_is_a_copy_or_refused():
    assert_close(core._FILLS["from_dlpack"](X), X, check_dtype=True)
    with pytest.raises(ValueError, match="copy=False"):
        core._FILLS["from_dlpack"](X, copy=False)


def test_a_function_that_was_looked_up_hides_no_builtin():
    assert core.any is mx.any
    assert core._FILLS["isdtype"](mx.int8, ("bool", "integral"))


def test_empty_arrays():
    assert core.take(mx.zeros((0, 3)), mx.array([[2, 0]]), axis=-1).shape == (0, 1, 2)
    assert core.matmul(mx.zeros((3, 0, 1)), mx.ones((1, 1, 1))).tolist() == [[], [], []]


def test_rows_of_a_transposed_array():
    host, ids = np.arange(6, dtype=np.float32).reshape(3, 1, 2), np.int32([0, 0])
    assert_close(core.take(mx.array(host).T, mx.array(ids), 1), host.T.take(ids, 1))


def test_determinants_inside_mlxs_compiler():
    host = np.float32([[[0, 2, 1], [1, 1, 0], [3, 0, 1]], [[1, 5, 0], [2, 1, 0], [0, 0, -2]]])
    expected = np.linalg.det(host), tuple(np.linalg.slogdet(host))
    with mx.stream(mx.cpu):
        assert_close((linalg._det(mx.array(host)), linalg._slogdet(mx.array(host))), expected)
    assert_close(mx.compile(linalg.linalg.det)(mx.array(host)), expected[0])

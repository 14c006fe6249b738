"""A device's declarations, and the part of the array API that portable code leans on."""

import operator
import pickle

import numpy as np
import pytest

import portarr as pa
from portarr.dispatch.arrays import scope_of
from portarr.plugin import DTYPES, astype, backend_of, constant, dtype_of, host_dtype
from portarr_conformance import assert_close

SIGNED = np.array([[-1.5, 0.25, 2.0], [0.75, -0.125, 0.5]], np.float32)
POSITIVE = np.array([[0.5, 0.25, 3.0], [1.25, 2.0, 0.125]], np.float32)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -1.0], np.float32)


def matches_numpy(device, f, *hosts, note=""):
    """`f(xp, *arrays)` has NumPy's values, is on the device, and stays float32 where NumPy does."""
    arrays = pa.to_device(hosts, device)
    with scope_of(arrays[0]):
        result, expected = f(pa.namespace(*arrays), *arrays), np.asarray(f(np, *hosts))
    assert_close(result, expected, check_dtype=expected.dtype.kind != "i", note=note)
    assert isinstance(result, np.generic) or pa.device_of(result) == device, note


def test_the_device_is_listed_and_its_name_parses_back(device):
    x = pa.to_device(SIGNED, device)
    assert pa.device_of(x) == pa.Device(str(device)) == pickle.loads(pickle.dumps(device)) == device
    assert device.partition(":")[2] in backend_of(x).devices()
    assert (tuple(x.shape), x.ndim) == ((2, 3), 2)


def test_an_absent_device_is_refused(device):
    # Not through `Device`, whose error would import every installed backend to list its devices.
    assert backend_of(pa.to_device(SIGNED, device)).parse("nowhere") is None


def test_each_declared_dtype_can_be_held_and_cast_to(device):
    assert {"bool", "int32", "float32"} <= device.dtypes
    host = np.array([0, 1, 1], np.float32)
    x = pa.to_device(host, device)
    for name in sorted(device.dtypes & DTYPES):
        for y in (astype(x, name), constant(host, x, name)):
            assert_close(y, host.astype(host_dtype(name)), check_dtype=True, note=name)
            assert pa.device_of(y) == device


def test_namespace_ignores_scalars_and_none(device):
    x = pa.to_device(SIGNED, device)
    assert pa.namespace(2.0, x, None, x) is pa.namespace(x)


@pytest.mark.parametrize(
    ("names", "hosts"),
    [
        ("abs negative sign square exp expm1 sin cos tanh floor ceil", [SIGNED]),
        ("sqrt log log1p", [POSITIVE]),
        ("isnan isinf isfinite", [SPECIAL]),
        ("add subtract multiply divide maximum minimum", [SIGNED, POSITIVE[0]]),
        ("pow", [POSITIVE, SIGNED]),
        ("maximum minimum", [SPECIAL, SPECIAL[::-1].copy()]),
        ("equal not_equal less less_equal greater greater_equal", [SIGNED, POSITIVE]),
        ("logical_and logical_or", [SIGNED > 0, POSITIVE > 1]),
        ("logical_not", [SIGNED > 0]),
    ],
    ids=["unary", "logs", "classes", "binary", "pow", "nan", "comparisons", "logic", "not"],
)
def test_elementwise_functions(device, names, hosts):
    for name in names.split():
        matches_numpy(device, lambda xp, *xs, name=name: getattr(xp, name)(*xs), *hosts, note=name)


def test_python_scalars_never_widen_an_array(device):
    for name in ("add", "sub", "mul", "truediv", "pow", "lt", "ge"):
        f = getattr(operator, name)
        matches_numpy(device, lambda xp, x, f=f: f(x, 2), POSITIVE, note=name)
        matches_numpy(device, lambda xp, x, f=f: f(1.5, x), POSITIVE, note=name)
    for name in sorted(device.dtypes & {"float16", "float32", "complex64"}):
        assert dtype_of(0.5 * astype(pa.to_device(SIGNED, device), name) + 1) == name


def test_reductions(device):
    for name in ("sum", "mean", "max", "min", "any", "all"):
        host = SIGNED > 0 if name in ("any", "all") else SIGNED
        for options in ({}, {"axis": -1, "keepdims": True}, {"axis": (0, 1)}):

            def reduce(xp, x, name=name, options=options):
                return getattr(xp, name)(x, **options)

            matches_numpy(device, reduce, host, note=f"{name} {options}")


CALLS = {
    "argmax": lambda xp, x: xp.argmax(x, axis=1),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (2, 2, 3)),
    "clip": lambda xp, x: xp.clip(x, min=-0.5, max=1.0),
    "concat": lambda xp, x: xp.concat([x, x], axis=1),
    "expand_dims": lambda xp, x: xp.expand_dims(x, axis=1),
    "flip": lambda xp, x: xp.flip(x, axis=1),
    "full_like": lambda xp, x: xp.full_like(x, -xp.inf),
    "matmul": lambda xp, x: xp.matmul(x, xp.matrix_transpose(x)),
    "ones_like": lambda xp, x: xp.ones_like(x),
    "permute_dims": lambda xp, x: xp.permute_dims(x, (1, 0)),
    "reshape": lambda xp, x: xp.reshape(x, (3, -1)),
    "slices": lambda xp, x: x[1:, None, ::2][..., 0],
    "squeeze": lambda xp, x: xp.squeeze(x[:1, :], axis=0),
    "stack": lambda xp, x: xp.stack([x, -x], axis=-1),
    "where": lambda xp, x: xp.where(x > 0, x, 0.5),
    "zeros_like": lambda xp, x: xp.zeros_like(x),
}


@pytest.mark.parametrize("name", CALLS)
def test_functions_of_one_array(device, name):
    matches_numpy(device, CALLS[name], SIGNED)


def test_take(device):
    matches_numpy(device, lambda xp, x, ids: xp.take(x, ids, axis=1), SIGNED, np.int32([2, 0, 2]))


def test_creation_functions_put_arrays_where_they_are_told(device):
    x = pa.to_device(SIGNED, device)
    backend, xp = backend_of(x), pa.namespace(x)
    options = {"dtype": backend.dtype("float32"), "device": backend.device_argument(x)}
    calls = {"zeros": [(2,)], "ones": [(2,)], "full": [(2,), 3], "arange": [3], "asarray": [[1, 2]]}
    for name, args in calls.items():
        made = getattr(xp, name)(*args, **options)
        assert_close(made, getattr(np, name)(*args, dtype=np.float32), check_dtype=True, note=name)
        assert pa.device_of(made) == device, name

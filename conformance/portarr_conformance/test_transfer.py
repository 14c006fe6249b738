"""Moves to and from the device, `similar`, ties and checkpoints."""

import dataclasses
import warnings

import numpy as np
import pytest

import portarr as pa
from portarr.plugin import INEXACT, backend_of, dtype_of, host_dtype


def home(x):
    return pa.to_device(x, "numpy")


def random_bits(name):
    dtype, rng = host_dtype(name), np.random.default_rng(0)
    return rng.integers(0, 2 if name == "bool" else 256, (3, 8 * dtype.itemsize), "u1").view(dtype)


def test_the_device_spells_itself(device):
    assert pa.Device(str(device)) == pa.Device(f" {device.upper()} ") == device


def test_every_dtype_goes_there_and_back_bit_for_bit(device):
    for name in device.dtypes:
        x = pa.to_device(random_bits(name), device)
        assert (pa.device_of(x), dtype_of(x), tuple(x.shape)) == (device, name, (3, 8))
        assert home(x).dtype == host_dtype(name)
        assert home(x).tobytes() == random_bits(name).tobytes(), name


def test_untidy_host_arrays(device):
    base = np.arange(12, dtype=np.float32).reshape(3, 4)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1)
    views = [base[::-1], base.T, base[:, ::2], np.broadcast_to(base[0], (2, 4)), base[:0]]
    views.append(base[:1][::-1])  # reversed, yet contiguous
    for host in (*views, base.astype(">f4"), unaligned, np.array(3, np.float32)):
        back = home(pa.synchronize(pa.to_device(host, device)))
        assert (back.shape, back.tolist()) == (host.shape, host.tolist())


def test_a_moved_array_shares_no_memory_with_its_source(device):
    copy = True if device == "numpy" else None
    for offset in range(16):  # some libraries adopt only memory that is aligned to their liking
        host = np.zeros(1024, np.float32)[offset:]
        moved = pa.to_device(host, device, copy=copy)
        host[:] = 1
        back = pa.to_device(moved, "numpy", copy=copy)
        assert not back.any()
        back[:] = 2
        assert not home(moved).any()


def test_an_array_already_there_is_returned_as_it_is(device):
    x = pa.to_device(np.zeros(3, np.float32), device)
    assert pa.to_device(x, device) is pa.to_device(x, device, dtype="float32", copy=False) is x
    copied = pa.to_device(x, device, copy=True)
    assert copied is not x
    if backend_of(x).mutable:
        x[:] = 1
    assert home(copied).tolist() == [0, 0, 0]


def test_a_cast_touches_only_floating_arrays(device):
    tree = pa.to_device(
        [np.full(1, 1.5, np.float32), np.ones(1, np.int32), np.ones(1, bool)], device
    )
    for name in device.dtypes & {"float16", "bfloat16", "float64"}:
        cast = pa.to_device(tree, device, dtype=name)
        assert list(map(dtype_of, cast)) == [name, "int32", "bool"]
        assert (pa.device_of(cast), float(home(cast[0])[0])) == (device, 1.5)


def test_float64_is_kept_or_narrows_with_one_warning(device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        moved = pa.to_device([np.full(1, 0.1), np.ones(1)], device)
    name = "float64" if "float64" in device.dtypes else "float32"
    assert [w.category for w in caught] == [pa.PrecisionWarning] * (name == "float32")
    assert (dtype_of(moved[0]), home(moved[0])[0]) == (name, np.array(0.1, name))


def test_a_wide_integer_is_kept_or_refused(device):
    tree = {"ids": np.array([2**32 + 5])}
    if "int64" in device.dtypes:
        assert home(pa.to_device(tree, device))["ids"].tolist() == [2**32 + 5]
    else:
        with pytest.raises(pa.DeviceError, match="'ids'"):
            pa.to_device(tree, device)


def test_similar(device):
    x = pa.to_device(np.ones((2, 3), np.float32), device)
    for made, shape, dtype in [
        (pa.similar(x), (2, 3), "float32"),
        (pa.similar(x, [4, np.int64(0)], dtype="int32"), (4, 0), "int32"),
        (pa.similar(x, (), fill=np.float64(2)), (), "float32"),
        (pa.similar(x, 5, dtype=np.bool_, fill=True), (5,), "bool"),
    ]:
        assert (pa.device_of(made), tuple(made.shape), dtype_of(made)) == (device, shape, dtype)
    for name in device.dtypes & INEXACT:
        assert home(pa.similar(x, 1, dtype=name, fill=0.1))[0] == np.array(0.1, host_dtype(name))
    for name, fill, value in (("float16", -1e9, -np.inf), ("uint64", 2**64 - 1, 2**64 - 1)):
        if name in device.dtypes:
            assert home(pa.similar(x, 1, dtype=name, fill=fill)).tolist() == [value]
    for wrong in ({"shape": -1}, {"shape": 1.5}, {"fill": "0"}, {"dtype": "int32", "fill": 0.5}):
        with pytest.raises(pa.PortarrError, match=list(wrong)[-1]):
            pa.similar(x, **wrong)


@dataclasses.dataclass
class Model:
    embed: object
    head: object
    name: str = "tiny"


def test_ties_survive_moves_and_equal_arrays_stay_distinct(device):
    w = np.ones(2)
    like = pa.to_device(np.ones(1, np.float32), device)
    for tree in (moved := pa.adapt([Model(w, w), w.copy()], like), home(moved)):
        assert tree[0].embed is tree[0].head is not tree[1]
        assert dtype_of(tree[1]) == "float32"
    assert pa.device_of(moved) == device


def test_checkpoints_keep_bits_and_ties(device, tmp_path):
    written = [name for name in device.dtypes if not name.startswith(("float4_", "float6_"))]
    path, host = tmp_path / "run.safetensors", {name: random_bits(name) for name in written}
    w = pa.to_device(np.arange(6, dtype=np.float32).reshape(2, 3), device).T
    tree = {"all": pa.to_device(host, device), "model": Model(w, w, "saved")}
    pa.save(path, tree)
    like = pa.fmap(pa.similar, {**tree, "model": Model(w, w)})
    loaded = pa.load(path, like)
    assert pa.device_of(loaded) == pa.device_of(pa.load(path, device=device)) == device
    assert loaded["model"].embed is loaded["model"].head
    assert loaded["model"].name == "saved"
    assert home(loaded["model"].head).tolist() == [[0, 3], [1, 4], [2, 5]]
    for name, x in home(loaded["all"]).items():
        assert (x.dtype, x.tobytes()) == (host[name].dtype, host[name].tobytes())

"""Floats of 8 bits and fewer, as quantised models have them."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch

import portarr as pa

NAMES = [f"float8_{s}" for s in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]


def by_hand(path, code, count, data):
    header = {
        "odd": {"dtype": code, "shape": [count], "data_offsets": [0, len(data)]},
        "w": {"dtype": "U8", "shape": [1], "data_offsets": [len(data), len(data) + 1]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data + b"\7")
    return path


@pytest.mark.parametrize("device", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("name", [name for name in NAMES if hasattr(torch, name)])
def test_every_8_bit_value_loads_casts_and_saves(tmp_path, name, device):
    bits = torch.arange(256, dtype=torch.uint8)
    theirs = bits.view(getattr(torch, name))
    safetensors.torch.save_file({"x": theirs}, tmp_path / "theirs")
    loaded = pa.load(tmp_path / "theirs", device=device)
    wide = pa.to_device(loaded["x"], "mlx", dtype="float32")
    np.testing.assert_array_equal(np.array(wide), theirs.float())
    pa.save(tmp_path / "ours", loaded)
    back = safetensors.torch.load_file(tmp_path / "ours")["x"]
    assert back.dtype == theirs.dtype and torch.equal(back.view(torch.uint8), bits)


@pytest.mark.parametrize(
    ("code", "data", "values"),
    [
        ("F4", b"\x21\x7f", [0.5, 1, -6, 6]),
        ("F6_E2M3", 0b111111_000001_010100_001000.to_bytes(3, "little"), [1, 3, 0.125, -7.5]),
        ("F6_E3M2", 0b111111_000001_010100_001100.to_bytes(3, "little"), [1, 4, 0.0625, -28]),
    ],
)
def test_packed_values_load_to_numpy(tmp_path, code, data, values):
    path = by_hand(tmp_path / "file", code, 8, 2 * data)
    with pytest.raises(pa.CheckpointError, match=r"'odd'.*load it to 'numpy' and cast"):
        pa.load(path, device="torch")
    assert pa.to_device(pa.load(path), "torch", dtype="float32")["odd"].tolist() == 2 * values


def test_a_dtype_that_cannot_be_read_matters_only_if_asked_for(tmp_path):
    path = by_hand(tmp_path / "file", "Q3", 8, b"\0\0\0")
    with pytest.warns(pa.LeftBehindWarning, match="'odd'"):
        assert pa.load(path, {"w": torch.zeros(1)}) == {"w": 7}
    with pytest.raises(pa.CheckpointError, match="'odd' has the dtype Q3"):
        pa.load(path)

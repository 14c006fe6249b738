"""Windows does not let a file be replaced while a program has it open."""

import contextlib
import errno
import os

import numpy as np
import pytest

import portarr as pa


def test_a_file_that_cannot_be_replaced_is_kept_and_the_remedy_given(tmp_path, monkeypatch):
    def refuse(source, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    pa.save(path := tmp_path / "run.safetensors", {"step": 1})
    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(pa.CheckpointError, match=r"Access is denied.*close it there"):
        pa.save(path, {"step": 2})
    assert pa.load(path) == {"step": 1} and list(tmp_path.iterdir()) == [path]


def test_saving_over_a_file_that_is_open(tmp_path):
    pa.save(path := tmp_path / "größe 模型.safetensors", {"w": np.ones(3)})
    loaded = pa.load(path)
    pa.save(path, {"w": loaded["w"] + 1})  # `load` has left nothing open
    outcome = pytest.raises(pa.CheckpointError) if os.name == "nt" else contextlib.nullcontext()
    with path.open("rb"), outcome:
        pa.save(path, {"w": loaded["w"] + 2})
    assert pa.load(path)["w"].tolist() == [2 if os.name == "nt" else 3] * 3
    assert loaded["w"].tolist() == [1] * 3 and list(tmp_path.iterdir()) == [path]

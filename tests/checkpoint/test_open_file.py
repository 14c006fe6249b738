"""Windows does not let a file be replaced while a program has it open."""

import errno
import os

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

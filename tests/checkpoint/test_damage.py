"""Interrupted saves, and files that are not what they should be."""

import json
import os
import random
import signal
import stat
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch

import portarr as pa


@pytest.fixture
def path(tmp_path):
    file = tmp_path / "run.safetensors"
    w = np.arange(6, dtype=np.float32)
    values = (1.5, np.random.default_rng(0), np.array(["a"]), {1}, np.float32(1))
    pa.save(file, {"w": w, "tied": [w], "z": np.ones(1, complex), "values": values})
    return file


posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no such limits, modes or pipes")


@posix
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"])
def test_a_full_disk_or_a_kill_leaves_the_previous_file(path, action):
    # Past the limit on file size, a write fails if the signal is ignored, and kills if it is not.
    script = f"""
import resource, signal, sys, numpy, portarr
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
signal.signal(signal.SIGXFSZ, signal.{action})
portarr.save(sys.argv[1], numpy.ones(1 << 20))
"""
    before = path.read_bytes()
    run = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert run.returncode == (1 if action == "SIG_IGN" else -signal.SIGXFSZ), run.stderr
    assert path.read_bytes() == before
    if action == "SIG_IGN":
        assert "File too large" in run.stderr
        assert list(path.parent.iterdir()) == [path]


@posix
def test_umask_mode_and_links(tmp_path):
    file, link = tmp_path / "file", tmp_path / "latest"
    previous = os.umask(0o027)
    try:
        pa.save(file, [1])
    finally:
        os.umask(previous)
    assert stat.S_IMODE(file.stat().st_mode) == 0o640
    link.symlink_to(file)
    pa.save(link, [2])
    assert link.is_symlink()
    assert (pa.load(file), stat.S_IMODE(file.stat().st_mode)) == ([2], 0o640)


def test_wrong_paths(tmp_path):
    with pytest.raises(pa.ArgumentTypeError, match="first argument"):
        pa.save({"w": np.ones(1)}, "file")
    for wrong in (tmp_path, tmp_path / "missing" / "file"):
        with pytest.raises(pa.CheckpointError, match="existing folder"):
            pa.save(wrong, [])
    with pytest.raises(FileNotFoundError, match="missing"):
        pa.load(tmp_path / "missing")


@posix
def test_a_pipe_is_neither_replaced_nor_read(tmp_path):
    pipe, link = tmp_path / "pipe", tmp_path / "link"
    os.mkfifo(pipe)
    link.symlink_to(pipe)
    for wrong in (pipe, link):
        for call in (pa.save, pa.load):
            with pytest.raises(pa.CheckpointError, match="not a regular file"):
                call(wrong, [np.ones(1)])
    assert pipe.is_fifo()


@pytest.mark.parametrize("name", ["模" * 80 + ".safetensors", "x" * 255, "saved.json"])
def test_any_valid_name(tmp_path, name):
    pa.save(tmp_path / name, [1])
    assert pa.load(tmp_path / name) == [1]


@pytest.mark.parametrize("library", ["numpy", "dask.array"])
def test_saving_and_loading_as_python_exits(tmp_path, library):
    script = f"""
import atexit, threading, {library} as xp

def save(name):
    import portarr
    portarr.save(name, [xp.arange(10**6)])
    portarr.save(name, portarr.load(name))

atexit.register(save, "atexit")
threading.Thread(target=lambda: (threading.main_thread().join(), save("thread"))).start()
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.stderr == b""
    for name in ("atexit", "thread"):
        assert np.array_equal(pa.load(tmp_path / name)[0], np.arange(10**6))


def test_a_pickle_is_named_as_one(path):
    torch.save({"w": torch.ones(1)}, path)
    with pytest.raises(pa.CheckpointError, match=rf"{path.name}.*pickle.*not a safetensors"):
        pa.load(path)


def test_a_newer_version(path):
    path.write_bytes(path.read_bytes().replace(b'version":"1"', b'version":"3"'))
    with pytest.raises(pa.CheckpointError, match=rf"{path.name}.*version 3.*upgrade"):
        pa.load(path)


def test_every_cut_is_noticed(path):
    whole = path.read_bytes()
    for size in (*range(12), *range(12, len(whole), 7), len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(pa.CheckpointError, match=rf"{path.name}.*cut"):
            pa.load(path)


def test_a_flipped_bit_anywhere_is_noticed(path):
    whole, rng = path.read_bytes(), random.Random(0)
    label = whole.index(b'"format":"pt"')  # which is for other tools, and is not read
    for position in (*range(label), *range(label + 13, len(whole))):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(pa.CheckpointError, match=path.name):
            pa.load(path)


def test_damage_in_a_large_array_is_noticed(path):
    pa.save(path, {"big": np.zeros(3_000_001, np.float32)})
    assert not pa.load(path)["big"].any()
    with open(path, "r+b") as file:
        file.seek(5_000_000)
        file.write(b"\1")
    with pytest.raises(pa.CheckpointError, match=r"'big' is damaged"):
        pa.load(path)


def mutate(value, rng):
    junk = [
        None,
        -1,
        0,
        3,
        10**30,
        1.5,
        "",
        "w",
        "os.system",
        "array",
        "tuple",
        "set",
        [],
        [[]],
        {},
    ]
    if isinstance(value, list | dict) and value and rng.random() < 0.85:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = mutate(value[key], rng)
        return value
    return rng.choice(junk)


@pytest.mark.parametrize("seed", range(3))
def test_any_well_sealed_metadata_loads_or_raises_our_error(path, seed):
    """The seal is made here as docs/checkpoints.md describes it."""
    like, whole, rng = pa.load(path), path.read_bytes(), random.Random(seed)
    end = 8 + int.from_bytes(whole[:8], "little")
    outcomes = set()
    for _ in range(500):
        header = json.loads(whole[8:end])
        metadata = header.pop("__metadata__")
        table = json.dumps(mutate(json.loads(metadata["portarr.tree"]), rng))
        tensors = json.dumps(sorted([name, t["dtype"], t["shape"]] for name, t in header.items()))
        seal = zlib.crc32((table + metadata["portarr.checksums"] + tensors).encode())
        metadata |= {"portarr.tree": table, "portarr.seal": f"{seal:08x}"}
        text = json.dumps({"__metadata__": metadata, **header}).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])
        for template in (None, like):
            try:
                pa.load(path, template)
                outcomes.add("loaded")
            except pa.CheckpointError as error:
                assert path.name in str(error)
                outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}

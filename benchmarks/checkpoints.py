"""`save` and `load` of 1 GB against plain safetensors, which takes no checksums."""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

import portarr as pa
from benchmarks.harness import Row, compare, peak, quickest, show
from portarr import optim


def many_arrays() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = []
        for count in (1000, 10_000):
            params = {f"layer{i}": {"weight": np.ones(2, np.float32)} for i in range(count)}
            run = optim.setup(optim.AdamW(), params), params
            arguments.append((Path(folder, str(count)), run))
        for f in (pa.save, pa.load):
            small, large = (partial(f, *own) for own in arguments)
            work = f"{f.__name__} 10,000 small parameters with AdamW's state"
            yield quickest(work, large, {"itself, on 1,000": small}, 15, rounds=3)


def rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    tree = {f"layer{i}": rng.random((2500, 2500), np.float32) for i in range(40)}
    data, largest = sum(x.nbytes for x in tree.values()), max(x.nbytes for x in tree.values())
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours"), Path(folder, "theirs")

        def save_durably() -> None:
            save_file(tree, theirs)
            with open(theirs) as file:
                os.fsync(file.fileno())

        def save() -> None:
            pa.save(ours, tree)

        plain = {"safetensors": lambda: save_file(tree, theirs)}
        yield compare("save 1 GB", save, plain, 1.5, rounds=3)
        yield compare("save 1 GB", save, {"safetensors, then fsync": save_durably}, rounds=3)
        reader = {"safetensors": lambda: load_file(theirs)}
        yield compare("load 1 GB", lambda: pa.load(ours), reader, 1.5, rounds=3)

        bound = "data plus largest array", data + largest, 1.0, "B"
        yield Row("peak memory, save", data + peak(save), *bound)
        yield Row("peak memory, load", peak(lambda: pa.load(ours)), *bound)
    yield from many_arrays()


if __name__ == "__main__":
    show(rows())

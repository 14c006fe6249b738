"""What type checkers, editors and `help` are told is what portarr does."""

import inspect
import os
import pydoc
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest

import portarr as pa
from portarr.dispatch import protocol
from portarr.dispatch.dtypes import DTYPES
from portarr.dispatch.registry import backend_of
from portarr.standard.backend import stand_ins_of

HERE = Path(__file__).parent
STAND_INS = stand_ins_of(backend_of(np.ones(1))).xp
PARTS = {
    "": pa.Namespace,
    "linalg": protocol.Linalg,
    "fft": protocol.Fft,
    "special": protocol.Special,
}


def test_mypy_passes_a_users_correct_code_and_finds_its_faults(tmp_path):
    cache = ["--no-sqlite-cache", "--cache-dir", tmp_path]
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", *cache]
    installed = {**os.environ, "PYTHONPATH": str(HERE.parents[1])}
    run = subprocess.run(
        [*command, "users_package"], cwd=HERE, env=installed, capture_output=True, text=True
    )
    assert run.stdout.startswith("Success: no issues found in 3 source files"), run.stdout
    read = {path.name for path in tmp_path.glob("*/*")}
    assert "portarr" in read and read.isdisjoint({"torch", "jax", "dask"})  # which take minutes


def declared(cls):
    """Each name of a protocol, with its function if it is one."""
    methods = {
        name: f
        for name, f in vars(cls).items()
        if inspect.isfunction(f) and f.__module__ == protocol.__name__
    }
    origins = {name: typing.get_origin(hint) for name, hint in typing.get_type_hints(cls).items()}
    return methods | {name: vars(t).get("__call__") if t else None for name, t in origins.items()}


def parameters(f, skip=0):
    """What a caller can tell of each parameter."""
    listed = [*inspect.signature(f).parameters.values()][skip:]
    unnamed = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL
    return [(p.kind, p.default, None if p.kind in unnamed else p.name) for p in listed]


@pytest.mark.parametrize("part", PARTS)
def test_the_protocol_has_the_namespaces_names_and_signatures(part):
    xp, names = getattr(STAND_INS, part) if part else STAND_INS, declared(PARTS[part])
    real = {name for name in vars(xp) if not name.startswith("_")}
    others = set() if part else {*DTYPES, "__array_api_version__", "__array_namespace_info__"}
    assert set(names) == real | others
    for name, typed in names.items():
        found = getattr(xp, name)
        assert bool(typed) == inspect.isroutine(found), name
        if typed:
            assert parameters(typed, skip=1) == parameters(found), name
            result = inspect.signature(found).return_annotation
            origin = typing.get_origin(typing.get_type_hints(typed)["return"])
            assert getattr(origin, "_fields", None) == getattr(result, "_fields", None), name


def test_the_protocols_of_answers_have_the_real_ones_names():
    info = STAND_INS.__array_namespace_info__()
    for name, typed in declared(protocol.Inspection).items():
        assert parameters(typed, skip=1) == parameters(getattr(info, name))
    for cls, limits in (
        (protocol.FloatLimits, STAND_INS.finfo(STAND_INS.float32)),
        (protocol.IntegerLimits, STAND_INS.iinfo(STAND_INS.int8)),
    ):
        for name, hint in typing.get_type_hints(cls).items():
            assert hint is typing.Any or type(getattr(limits, name)) is hint


@pytest.mark.parametrize(
    ("device", "lacking"),
    [("numpy", {"bfloat16"}), ("torch", set()), ("jax", set()), ("mlx", {"complex128"})],
)
def test_each_librarys_namespace_has_the_protocols_names(device, lacking):
    xp = pa.namespace(pa.to_device(np.ones(1, np.float32), device))
    for part, cls in PARTS.items():
        real = getattr(xp, part) if part else xp
        assert {name for name in declared(cls) if not hasattr(real, name)} <= lacking


@pytest.mark.parametrize("transform", [pa.compile, pa.vmap, pa.value_and_grad, pa.remat, pa.op])
def test_a_transformed_function_keeps_its_signature_and_help(transform):
    def scaled(x: np.ndarray, by: float = 2.0, *, exact: bool = False) -> np.ndarray:
        """Multiply it."""

    f = transform(scaled)
    assert (f.__name__, inspect.signature(f)) == ("scaled", inspect.signature(scaled))
    page = pydoc.render_doc(f, renderer=pydoc.plaintext)
    assert "Multiply it." in page
    assert transform is pa.op or "by: float = 2.0" in page


@pytest.mark.parametrize("transform", [pa.compile, pa.vmap, pa.value_and_grad, pa.remat])
def test_a_transformed_method_keeps_its_signature_and_help(transform):
    class Model:
        @transform
        def apply(self, x, scale=1.0):
            """Run it."""

    assert str(inspect.signature(Model.apply)) == "(self, x, scale=1.0)"
    assert str(inspect.signature(Model().apply)) == "(x, scale=1.0)"
    for subject in (Model, Model().apply):
        page = pydoc.render_doc(subject, renderer=pydoc.plaintext)
        assert "x, scale=1.0)" in page and "Run it." in page

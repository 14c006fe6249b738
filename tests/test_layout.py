"""Imports point one way, and extensions keep to public names and a few shared helpers."""

import ast
import importlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
LIBRARIES = {"torch", "jax", "jaxlib", "mlx", "cupy", "dask", "numba", "optax", "portarr_ext"}
LAYERS = [
    *("errors", "dispatch", "tree", "transfer", "checkpoint", "ops", "primitives", "standard"),
    *("batching", "grad", "fusion", "composites", "random", "program", "optim"),
]


def imports(folder):
    """Each file, module and name imported under `folder`, lazily or for annotations too."""
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = getattr(node, "module", None)
                yield file.relative_to(ROOT), module or alias.name, module and alias.name


def test_the_core_imports_no_backend():
    assert [entry for entry in imports("portarr") if entry[1].split(".")[0] in LIBRARIES] == []


def test_the_cores_layers_import_downwards():
    upwards = []
    for file, module, _ in imports("portarr"):
        own, parts = file.parts[1].removesuffix(".py"), module.split(".")
        if own in LAYERS and parts[0] == "portarr" and len(parts) > 1:
            upwards += [(file, module)] * (parts[1] not in LAYERS[: LAYERS.index(own) + 1])
    assert upwards == []


def unlisted(folder):
    """The modules of the core from which `folder` imports a name that is in no `__all__`."""
    return {
        module
        for _, module, name in imports(folder)
        if module.split(".")[0] == "portarr"
        and name is not None
        and name not in getattr(importlib.import_module(module), "__all__", ())
    }


def test_examples_use_only_public_names():
    assert unlisted("examples") == set()


def test_extensions_share_only_these_helpers():
    shared = {
        "dispatch": "autodiff backend dtypes known_routes namespace nodes registry",
        "ops": "activations attention channels conv_generic logsumexp lookup normalise "
        "pool_generic resize scatter",
        "fusion": "compiler graph table",
        "optim": "foreign",
        "tree": "kinds",
    }
    modules = {f"portarr.{part}.{name}" for part in shared for name in shared[part].split()}
    assert unlisted("portarr_ext") == modules | {"portarr.primitives"}

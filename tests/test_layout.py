"""Imports point one way, and extensions keep to public names and a few shared helpers."""

import ast
import collections
import graphlib
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LIBRARIES = {"torch", "jax", "jaxlib", "mlx", "cupy", "dask", "llvmlite", "optax", "portarr_ext"}
LAYERS = [
    *("errors", "dispatch", "tree", "transfer", "checkpoint"),
    *("ops", "primitives", "standard"),  # what a function means
    *("guards", "program"),  # its capture
    *("batching", "grad", "flow"),  # its transformations
    *("compiler", "linalg", "special", "random", "optim"),
]
UPWARDS = {
    ("portarr/ops/channel_norms.py", "portarr.primitives.elementwise"),
    ("portarr/ops/fused_activations.py", "portarr.compiler.fuse"),
}
"""Operations whose formulas call `stop_gradient` or `fuse`, as a user's might."""


def imports(folder):
    """Each file, module and name imported under `folder`, lazily or for annotations too."""
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = getattr(node, "module", None)
                yield file.relative_to(ROOT), module or alias.name, module and alias.name


def test_the_core_imports_no_backend():
    assert [entry for entry in imports("portarr") if entry[1].split(".")[0] in LIBRARIES] == []


def test_nothing_takes_a_lock_that_a_fork_may_inherit():
    """Python 3.11's `cached_property` has one."""
    for file in (*ROOT.glob("portarr/**/*.py"), *ROOT.glob("portarr_ext/**/*.py")):
        assert not re.search(
            r"@(functools\.cached_property)|functools import .*cached_p", file.read_text()
        )


def test_the_cores_layers_import_downwards():
    upwards = []
    for file, module, _ in imports("portarr"):
        own, parts = file.parts[1].removesuffix(".py"), module.split(".")
        if own in LAYERS and parts[0] == "portarr" and len(parts) > 1:
            upwards += [(file.as_posix(), module)] * (
                parts[1] not in LAYERS[: LAYERS.index(own) + 1]
            )
    assert set(upwards) == UPWARDS
    folders = {path.parent.name for path in ROOT.glob("portarr/*/__init__.py")}
    assert folders == set(LAYERS) - {"errors"}


def test_no_modules_import_each_other():
    needs = collections.defaultdict(set)
    for file, module, name in (*imports("portarr"), *imports("portarr_ext")):
        for imported in (module, f"{module}.{name}"):
            needs[".".join(file.with_suffix("").parts)].add(imported)
    assert [*graphlib.TopologicalSorter(needs).static_order()]


def unlisted(folder, pattern="*.py"):
    """What `folder` imports from the core that is in no `__all__`: names, and inner modules."""
    return {
        f"{module}.{name}" if name else module
        for file, module, name in imports(folder)
        if module.split(".")[0] == "portarr"
        and file.match(pattern)
        and (module, name) != ("portarr", None)
        and name not in getattr(importlib.import_module(module), "__all__", ())
    }


def test_examples_use_only_public_names():
    assert unlisted("examples") == set()


@pytest.mark.parametrize(
    "pattern",
    [
        *("runner.py", "routes/programs.py", "dask/rows.py", "jax/exact.py", "mlx/metal.py"),
        *("torch/shards.py", "torch/foreach.py", "torch/memory.py"),
        *("mlx/memory.py", "mlx/subprograms.py"),
        *("torch/subprograms.py", "jax/callbacks.py", "jax/loops.py", "jax/meshes.py"),
    ],
)
def test_runners_use_only_public_names(pattern):
    assert [*ROOT.glob(f"portarr_ext/**/{pattern}")]
    assert unlisted("portarr_ext", pattern) == set()


SHARED = {
    "compiler.captures": "Captures",
    "compiler.compile": "CompiledFunction",
    "compiler.compiled": "Compiled",
    "compiler.signature": "Call",
    "compiler.transformed": "Transformed",
    "compiler.trap": "launch_checked",
    "dispatch": "routes",
    "dispatch.arrays": "from_host",
    "dispatch.autodiff": "Differentiable Differentiated Rule or_zeros",
    "dispatch.backend": "ACCUMULATING LONG_PRODUCT LONG_SUM",
    "dispatch.cache": "Plans cached_property",
    "dispatch.dtypes": "complex_of real_part spell working_dtype",
    "dispatch.escapes": "is_differentiating note_escape noting",
    "dispatch.forks": "ShortLock lock_that_forks_await",
    "dispatch.interpreter": "refilled site_of",
    "dispatch.known_routes": "by_signature planned",
    "dispatch.lines": "Line blaming user_line",
    "dispatch.namespace": "amended",
    "dispatch.nodes": "Blank Mark Parts",
    "dispatch.op": "Op Packed",
    "dispatch.registry": "find_backend",
    "errors": "PrecisionWarning is_portarr warn",
    "flow.nodes": "pulled",
    "guards.reads": "Reads",
    "guards.watch": "Surroundings",
    "ops": "pool_generic",
    "ops.activations": "TANH_CUBIC TANH_SCALE gelu_within_bounds",
    "ops.attention": "SCORES attended attended_grad with_one_mask",
    "ops.channels": "channel_affine channel_moments channel_sums",
    "ops.cross_entropy": "reduced",
    "ops.logsumexp": "logsumexp_grad",
    "ops.lookup": "in_range",
    "ops.normalise": "rms_norm_grad",
    "ops.operands": "narrowed widened",
    "ops.pad": "Widths",
    "ops.pool_generic": "lowest",
    "ops.resize": "Stretch resize_grad sources",
    "ops.scatter": "COMBINE along",
    "optim.foreign": "ForeignSteps parts",
    "optim.rule": "adjusted settings",
    "optim.step": "advance",
    "primitives": "elementwise shapes",
    "primitives.elementwise": "POWERS negative_power rounded",
    "primitives.elimination": "Leaves pivoted_lu substituted unpacked",
    "program.capture": "Captured captured_apart of_generic",
    "program.library_call": "LibraryCall",
    "program.plan": "Plan",
    "program.outer": "GROWTH SMALLEST",
    "program.program": "in_slots",
    "program.simplify": "pruned",
    "program.stepper": "stepper_of",
    "tree.classify": "action_of",
    "tree.collector": "uncollected",
    "tree.flat": "pick picker replaced_at",
    "tree.kinds": "DictKind Sealed TupleKind",
    "tree.objects": "RecordKind",
    "tree.overlap": "overlaps",
    "tree.structure": "token",
}


def test_extensions_share_only_these_helpers():
    names = {f"portarr.{module}.{name}" for module in SHARED for name in SHARED[module].split()}
    assert unlisted("portarr_ext") == names

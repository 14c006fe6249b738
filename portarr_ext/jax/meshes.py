"""Programs over a mesh with explicit axes, along which JAX wants each result's sharding spelt out.

A program names none. Where that leaves one ambiguous, as for a gradient over a sharded batch, the
program runs on the same devices with automatic axes, and its results go back to the caller's mesh.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from portarr.plugin import Array, Arrays


def explicit_mesh(arrays: Arrays) -> Mesh | None:
    """The first such mesh among those of these arrays, unless any is being traced."""
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return None
    meshes = (mesh for mesh in map(mesh_of, arrays) if mesh is not None)
    return next((mesh for mesh in meshes if AxisType.Explicit in mesh.axis_types), None)


def mesh_of(x: Array) -> Any:
    """The mesh over which `x` is sharded, or None."""
    return getattr(getattr(x, "sharding", None), "mesh", None)


def _moved(arrays: Arrays, old: Mesh, new: Mesh) -> list[Array]:
    return [
        jax.device_put(x, jax.NamedSharding(new, x.sharding.spec)) if mesh_of(x) == old else x
        for x in arrays
    ]


class OnAnyMesh:
    """Calls one jitted function, with automatic axes once explicit ones have failed it."""

    def __init__(self) -> None:
        self._failed = False

    def __call__(self, run: Callable[..., Arrays], *arrays: Array) -> Arrays:
        if (explicit := explicit_mesh(arrays)) is None:
            return run(*arrays)
        if not self._failed:
            try:
                return run(*arrays)
            except Exception as error:  # JAX does not export the class
                if type(error).__name__ != "ShardingTypeError":
                    raise
                self._failed = True
        return _with_automatic_axes(run, explicit, arrays)


def _with_automatic_axes(run: Callable[..., Arrays], explicit: Mesh, arrays: Arrays) -> Arrays:
    kinds = (AxisType.Auto,) * len(explicit.axis_names)
    automatic = Mesh(explicit.devices, explicit.axis_names, axis_types=kinds)
    given = _moved(arrays, explicit, automatic)
    with jax.set_mesh(automatic):
        results = run(*given)
    return _moved(results, automatic, explicit)

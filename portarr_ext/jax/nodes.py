"""How trees enter JAX's descriptions of arrays, and flax.nnx's models."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from portarr.dispatch.nodes import Blank, Mark, Parts
from portarr.plugin import OPAQUE, NodeKind, ObjectKind


class _Description(ObjectKind):
    """What `jax.eval_shape` has in place of each array."""

    def expecting(self, node: Any, saved: Any) -> Any:
        if isinstance(saved, dict):  # the description itself was saved
            return node
        is_key = jax.dtypes.issubdtype(node.dtype, jax.dtypes.prng_key)
        shape = jax.eval_shape(jax.random.key_data, node).shape if is_key else node.shape
        mesh = getattr(node.sharding, "mesh", None)
        if node.sharding is None or isinstance(mesh, jax.sharding.AbstractMesh):
            return Blank(shape, "jax")
        return Blank(shape, "jax", functools.partial(jax.device_put, device=node.sharding))


class _Module(ObjectKind):
    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        yield node, "frozen"  # but for the `Param`s in it


class _Param(ObjectKind):
    def marks(self, node: Any) -> Iterator[tuple[Any, Mark]]:
        yield node.get_raw_value(), "parameter"


class _Statistic(_Module):
    """Any other variable: a running mean, a cache, a count of random draws."""

    def current(self, node: Any) -> Any:
        return node.get_raw_value()

    def catch_up(self, node: Any, value: Any) -> None:
        node.set_raw_value(value)


class _TraceState(NodeKind):
    """flax lets an object be written only under the transformation in which it was made."""

    rebuilds = "always"
    mutable = False

    def split(self, node: Any) -> Parts:
        return None, (), ()

    def build(self, aux: Any, keys: Sequence[Any], children: list[Any]) -> Any:
        return self.cls()

    def saves(self, key: Any) -> bool:
        return False


class _ModuleState(ObjectKind):
    rebuilds = "always"  # for its trace state


def kind_of(cls: type) -> NodeKind | None:
    """The kind of one of JAX's or flax's classes, where it is not a plain object."""
    if issubclass(cls, jax.ShapeDtypeStruct):
        return _Description(cls)
    if nnx := sys.modules.get("flax.nnx"):
        for base, kind in (
            (nnx.Param, _Param),
            (nnx.Variable, _Statistic),
            (nnx.Pytree, _Module),
            (nnx.pytreelib.PytreeState, _ModuleState),
            (nnx.tracers.TraceState, _TraceState),
        ):
            if issubclass(cls, base):
                return kind(cls)
    whole = jax.Device, jax.sharding.Sharding, jax.sharding.Mesh
    return OPAQUE if issubclass(cls, whole) else None

"""An optimiser's state as a pytree: its rules are static, and its step counts one vector."""

from typing import Any

import jax
import numpy as np

from portarr.optim import State
from portarr.optim.foreign import parts
from portarr.plugin import Array


def place_for_counts(x: Array) -> Any:
    """The sharding of a whole copy on each of the devices to which `x` is committed, if any."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array) or not x.committed:
        return None
    named = isinstance(x.sharding, jax.NamedSharding)
    return jax.NamedSharding(x.sharding.mesh, jax.P()) if named else x.sharding


def _flatten(state: State) -> tuple[Any, Any]:
    layout, numbers, steps, arrays = parts(state)
    if type(steps) is tuple:
        # Placed as a jit will return them, or its second call would compile again.
        first = next((x for held in arrays for x in held), None)
        where = layout.counts_place if first is None else place_for_counts(first)
        steps = jax.device_put(np.array(steps, np.int32), where)
    # A child for each parameter, so that JAX's messages and sharding rules see its path.
    keys = (jax.tree_util.DictKey(entry.path) for entry in layout.entries)
    children = (jax.tree_util.GetAttrKey("steps"), steps), *zip(keys, arrays, strict=True)
    return children, (layout, tuple(numbers))


def _unflatten(static: Any, children: Any) -> State:
    layout, numbers = static
    return State(layout, numbers, children[0], children[1:])


def register() -> None:
    jax.tree_util.register_pytree_with_keys(State, _flatten, _unflatten)

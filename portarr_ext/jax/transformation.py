"""A rule as an optax `GradientTransformation`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr

from portarr import ArgumentError, optim
from portarr.optim.step import advance


def _by_path(tree: Any) -> tuple[dict[str, Any], Any]:
    """Any pytree as a dict, since JAX can take apart classes that portarr's trees do not enter."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda x: x is None)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in pairs]
    if len(set(names)) < len(names):
        names = [jax.tree_util.keystr(path) for path, _ in pairs]
    # The gradient of an integer array has the dtype float0.
    absent = (x is None or getattr(x, "dtype", None) == jax.dtypes.float0 for _, x in pairs)
    leaves = (None if skip else jnp.asarray(x) for (_, x), skip in zip(pairs, absent, strict=True))
    return dict(zip(names, leaves, strict=True)), structure


def _reads_parameters(state: optim.State, grads: dict[str, Any]) -> bool:
    """Whether the next step may depend on the values of the parameters."""
    try:
        step = jax.make_jaxpr(lambda xs: advance(state, xs, grads, delta=True))(grads).jaxpr
    except jax.errors.JAXTypeError:  # the rule branches on some array's values
        return True
    return any(dce_jaxpr(step, [True] * len(step.outvars))[1])


def transformation(rule: optim.Rule) -> Any:
    """As in optax, each path is a parameter of its own, and `update` returns what to add."""
    import optax

    def init(params: Any) -> Any:
        if not jax.tree.leaves(params):  # as from a label of `optax.partition` that is not in use
            return optax.EmptyState()
        return optim.setup(rule, _by_path(params)[0], ties=False)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if isinstance(state, optax.EmptyState) and not jax.tree.leaves(updates):
            return updates, state
        grads = _by_path(updates)[0]
        if params is None and _reads_parameters(state, grads):
            raise ArgumentError(f"{rule!r} needs the parameters; call update(grads, state, params)")
        xs, structure = _by_path(updates if params is None else params)
        state, moves = advance(state, xs, grads, delta=True)
        # An array that took no step came back as it went in.
        leaves = [
            jnp.zeros_like(x) if x is not None and moves[name] is x else moves[name]
            for name, x in xs.items()
        ]
        return jax.tree.unflatten(structure, leaves), state

    return optax.GradientTransformationExtraArgs(init, update)

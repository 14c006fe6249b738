"""Callbacks from inside JAX's transformations."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from portarr.plugin import Array, Arrays, Callback, Site, backend_of, host_dtype

_last_errors: dict[str, Exception] = {}
"""The errors on their way to a caller, each keyed by a mark in the message that XLA passes on."""
_MOST_KEPT = 16


def called_back(callback: Callback, site: Site, arrays: Arrays) -> Arrays:
    """`Runner.callback`, for arrays that may be traced."""
    if site.place is not None and not any(isinstance(x, jax.core.Tracer) for x in arrays):
        return callback.on(site, arrays)
    run = functools.partial(_on_host, callback)
    if not callback.made:
        jax.debug.callback(run, *arrays, ordered=callback.ordered)
        return []
    made = [jax.ShapeDtypeStruct(shape, host_dtype(dtype)) for shape, dtype in callback.made]
    return jax.pure_callback(run, made, *arrays, vmap_method="sequential")


def _on_host(callback: Callback, *arrays: Array) -> Arrays:
    try:
        return [np.array(backend_of(y).to_host(y)) for y in callback.function(*arrays)]
    except Exception as error:
        _last_errors[mark := f"<portarr callback error {id(error)}>"] = error
        for old in [*_last_errors][:-_MOST_KEPT]:  # under the caller's own jit, none is claimed
            _last_errors.pop(old, None)
        raise RuntimeError(f"{type(error).__name__}: {error} {mark}") from error


def raising_as_itself(run: Callable[..., Arrays], *arrays: Array) -> Arrays:
    """`run(*arrays)`, once its callbacks are over. XLA would give their errors as its own."""
    try:
        results = run(*arrays)
        if not any(isinstance(x, jax.core.Tracer) for x in (*arrays, *results)):
            jax.block_until_ready(results)
            jax.effects_barrier()
        return results
    except Exception as error:
        if mark := next((mark for mark in [*_last_errors] if mark in str(error)), None):
            raise _last_errors.pop(mark) from None
        raise

"""`binary_cross_entropy`. A route gives each element's loss, in the dtype in which it is summed."""

from typing import Any

from portarr.dispatch.arrays import astype
from portarr.dispatch.backend import A, Array
from portarr.dispatch.dtypes import FLOATING, promote
from portarr.dispatch.op import checks_for
from portarr.dispatch.protocol import Namespace
from portarr.ops.cross_entropy import REDUCTIONS, Reduction, reduced
from portarr.ops.fused_activations import decay, formula
from portarr.ops.operands import REAL, checked_dtype, misfit, narrowed, one_of, widened


@formula
def _binary_cross_entropy(xp: Namespace[Array], logits: Array, target: Array) -> Array:
    return logits * xp.where(logits < 0, -target, 1 - target) + xp.log1p(decay(xp, logits))


@formula
def binary_cross_entropy_grad(xp: Namespace[Array], dy: Array, x: Array, target: Array) -> Array:
    """The gradient with respect to the logits `x`."""
    small = decay(xp, x)
    unlikely = small / (1 + small)
    return dy * xp.where(x < 0, unlikely - target, (1 - target) - unlikely)


@_binary_cross_entropy.gradient
def _rule(dy: Array, y: Array, logits: Array, target: Array) -> tuple[Any, ...]:
    return lambda: binary_cross_entropy_grad(dy, logits, target), lambda: -(dy * logits)


@checks_for(_binary_cross_entropy)
def binary_cross_entropy(logits: A, target: A, *, reduction: Reduction = "mean") -> A:
    """The loss of the probabilities `sigmoid(logits)` against `target`, of the same shape.

    >>> import numpy as np
    >>> binary_cross_entropy(np.array([0.0, -1000.0]), np.array([1, 1]), reduction="none").round(4)
    array([6.931e-01, 1.000e+03])
    """
    name = "binary_cross_entropy"
    dtypes = [checked_dtype(name, "logits", logits, FLOATING)]
    dtypes += {checked_dtype(name, "target", target, REAL | {"bool"})} & FLOATING
    one_of(name, "reduction", reduction, REDUCTIONS)
    scores, wanted = (astype(x, promote(*dtypes)) for x in (logits, target))
    if tuple(scores.shape) != tuple(wanted.shape):
        raise misfit(name, "target must have the shape of logits", logits=logits, target=target)
    losses = _binary_cross_entropy(widened(scores), widened(wanted))
    return narrowed(reduced(losses, reduction), scores)

"""Activations, normalisation, ids and attention on NumPy, forwards and backwards."""

from typing import Any

import numpy as np

import portarr as pa
from portarr.ops.logsumexp import logsumexp_grad
from portarr.plugin import (
    FLOATING,
    Host,
    attention_grad,
    cross_entropy_grad,
    dtype_of,
    embedding_grad,
    gelu_grad,
    layer_norm_grad,
    log_softmax_grad,
    relu_grad,
    route,
    softmax_grad,
)
from portarr_ext.host.network import activations, attention, lookup, normalise
from portarr_ext.host.views import views


@route(pa.relu, "numpy")
def relu(x: Host) -> Host:
    return np.maximum(x, x.dtype.type(0))


@route(pa.embedding, "numpy")
def embedding(table: Host, ids: Host) -> Host:
    return np.take(np.asarray(table), ids, axis=0)


def _not_floating(dy: Host, *rest: Any) -> str | None:
    return None if dtype_of(dy) in FLOATING else "it is for real floating dtypes"


def _not_worth_a_kernel(x: Host) -> str | None:
    # NumPy's maximum with a scalar does not vectorise.
    return _not_floating(x) if x.size >= 2**14 else "NumPy's own is quicker on a small array"


views.route(pa.gelu, activations.gelu)
views.route(gelu_grad, activations.gelu_grad)
views.route(pa.relu, activations.relu, _not_worth_a_kernel)
views.route(relu_grad, activations.relu_grad)
views.route(pa.softmax, normalise.softmax)
views.route(softmax_grad, normalise.softmax_grad)
views.route(pa.log_softmax, normalise.log_softmax)
views.route(log_softmax_grad, normalise.log_softmax_grad)
views.route(pa.layer_norm, normalise.layer_norm)
views.route(layer_norm_grad, normalise.layer_norm_grad)
views.route(embedding_grad, lookup.embedding_grad, _not_floating)
views.route(pa.logsumexp, lookup.logsumexp)
views.route(logsumexp_grad, lookup.logsumexp_grad)
views.route(pa.cross_entropy, lookup.cross_entropy)
views.route(cross_entropy_grad, lookup.cross_entropy_grad)
views.route(pa.attention, attention.attention, attention.declines)
views.route(attention_grad, attention.attention_grad, attention.declines)

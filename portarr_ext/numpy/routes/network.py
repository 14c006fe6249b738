"""What NumPy has none of takes a host kernel: norms, attention, pools and convolution."""

import numpy as np

import portarr as pa
from portarr.ops.channels import channel_affine, channel_moments, channel_sums
from portarr.ops.logsumexp import logsumexp_grad
from portarr.ops.normalise import rms_norm_grad
from portarr.plugin import (
    Host,
    attention_grad,
    cross_entropy_grad,
    embedding_grad,
    gelu_grad,
    layer_norm_grad,
    log_softmax_grad,
    relu_grad,
    route,
    softmax_grad,
)
from portarr_ext.numpy.host import host, not_floating


@route(pa.relu, "numpy")
def relu(x: Host) -> Host:
    return np.maximum(x, x.dtype.type(0))


@route(pa.embedding, "numpy")
def embedding(table: Host, ids: Host) -> Host:
    return np.take(np.asarray(table), ids, axis=0)


def _not_worth_a_kernel(x: Host) -> str | None:
    # NumPy's maximum with a scalar does not vectorise.
    return not_floating(x) if x.size >= 2**14 else "NumPy's own is quicker on a small array"


host.route(pa.relu, _not_worth_a_kernel)
host.route(embedding_grad, not_floating)
host.route_pools()
for function in (
    *(pa.gelu, gelu_grad, relu_grad, pa.softmax, softmax_grad, pa.log_softmax, log_softmax_grad),
    *(pa.layer_norm, layer_norm_grad, pa.rms_norm, rms_norm_grad),
    *(channel_moments, channel_affine, channel_sums),
    *(pa.logsumexp, logsumexp_grad, pa.cross_entropy, cross_entropy_grad),
    *(pa.conv, pa.conv_grad),
):
    host.route(function)
for operation in (pa.attention, attention_grad):  # heads that a view split are joined by one
    host.route(operation, run=host.kernel(operation, any_order=True))

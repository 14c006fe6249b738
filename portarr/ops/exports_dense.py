"""The products and network operations that `portarr` exports."""

from portarr.ops.activations import gelu, relu
from portarr.ops.attention import attention
from portarr.ops.lookup import cross_entropy, embedding
from portarr.ops.normalise import layer_norm, log_softmax, softmax
from portarr.ops.products import batched_matmul, linear, matmul

__all__ = [
    "attention",
    "batched_matmul",
    "cross_entropy",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "matmul",
    "relu",
    "softmax",
]

"""The names that backend extensions build on, the built-in ones included."""

from portarr.dispatch.arrays import astype, constant, dtype_of
from portarr.dispatch.backend import Array, Backend, Host
from portarr.dispatch.dtypes import DTYPES, FLOAT8, FLOATING, HALF, INEXACT, host_dtype, promote
from portarr.dispatch.nodes import NodeKind
from portarr.dispatch.op import operation_of, route
from portarr.dispatch.registry import backend_of
from portarr.ops.activations import gelu_grad, relu_grad
from portarr.ops.attention import attention_grad
from portarr.ops.cross_entropy import cross_entropy_grad
from portarr.ops.lookup import embedding_grad
from portarr.ops.normalise import layer_norm_grad, log_softmax_grad, softmax_grad
from portarr.ops.window import Axis, Window
from portarr.program.stepper import Stepper, register_stepper
from portarr.tree.kinds import OPAQUE
from portarr.tree.objects import ObjectKind

__all__ = [
    "DTYPES",
    "FLOAT8",
    "FLOATING",
    "HALF",
    "INEXACT",
    "OPAQUE",
    "Array",
    "Axis",
    "Backend",
    "Host",
    "NodeKind",
    "ObjectKind",
    "Stepper",
    "Window",
    "astype",
    "attention_grad",
    "backend_of",
    "constant",
    "cross_entropy_grad",
    "dtype_of",
    "embedding_grad",
    "gelu_grad",
    "host_dtype",
    "layer_norm_grad",
    "log_softmax_grad",
    "operation_of",
    "promote",
    "register_stepper",
    "relu_grad",
    "route",
    "softmax_grad",
]

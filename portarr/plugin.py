"""The names that backend extensions build on, the built-in ones included."""

from portarr.dispatch.arrays import astype, constant, dtype_of
from portarr.dispatch.backend import Array, Backend, Host
from portarr.dispatch.dtypes import (
    COMPLEX,
    DTYPES,
    FLOAT8,
    FLOATING,
    HALF,
    INEXACT,
    INTEGER,
    host_dtype,
    promote,
    wide_dtype,
)
from portarr.dispatch.interpreter import Site, Slot, Type, type_of
from portarr.dispatch.nodes import NodeKind
from portarr.dispatch.op import operation_of, route
from portarr.dispatch.primitive import PRIMITIVES, Primitive
from portarr.dispatch.registry import backend_of
from portarr.flow.callback import Callback
from portarr.flow.nodes import Cond, Scan, While
from portarr.flow.rows import Rows, on_pieces, only_groups
from portarr.flow.subprogram import Pullback, Subprogram
from portarr.ops.activations import gelu_grad, relu_grad
from portarr.ops.attention import attention_grad
from portarr.ops.cross_entropy import cross_entropy_grad
from portarr.ops.lookup import embedding_grad
from portarr.ops.normalise import layer_norm_grad, log_softmax_grad, softmax_grad
from portarr.ops.window import Axis, Window
from portarr.program.program import Kernels, Nested, Node, Program, Value
from portarr.program.runner import Arrays, Executable, Runner, register_runner
from portarr.program.stepper import Stepper, register_stepper
from portarr.tree.kinds import OPAQUE
from portarr.tree.objects import ObjectKind
from portarr.tree.overlap import overlaps

__all__ = [
    "COMPLEX",
    "DTYPES",
    "FLOAT8",
    "FLOATING",
    "HALF",
    "INEXACT",
    "INTEGER",
    "OPAQUE",
    "PRIMITIVES",
    "Array",
    "Arrays",
    "Axis",
    "Backend",
    "Callback",
    "Cond",
    "Executable",
    "Host",
    "Kernels",
    "Nested",
    "Node",
    "NodeKind",
    "ObjectKind",
    "Primitive",
    "Program",
    "Pullback",
    "Rows",
    "Runner",
    "Scan",
    "Site",
    "Slot",
    "Stepper",
    "Subprogram",
    "Type",
    "Value",
    "While",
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
    "on_pieces",
    "only_groups",
    "operation_of",
    "overlaps",
    "promote",
    "register_runner",
    "register_stepper",
    "relu_grad",
    "route",
    "softmax_grad",
    "type_of",
    "wide_dtype",
]

"""The names that backend extensions build on, the built-in ones included."""

from portarr.dispatch.arrays import astype, constant, dtype_of
from portarr.dispatch.backend import Array, Backend, Host
from portarr.dispatch.dtypes import (
    COMPLEX,
    DTYPES,
    FLOATING,
    HALF,
    INEXACT,
    INTEGER,
    host_dtype,
    promote,
)
from portarr.dispatch.op import operation_of, route
from portarr.dispatch.registry import backend_of
from portarr.ops.window import Axis, Window
from portarr.tree.kinds import OPAQUE, DictKind, Mark, NodeKind, Sealed
from portarr.tree.objects import ObjectKind

__all__ = [
    "COMPLEX",
    "DTYPES",
    "FLOATING",
    "HALF",
    "INEXACT",
    "INTEGER",
    "OPAQUE",
    "Array",
    "Axis",
    "Backend",
    "DictKind",
    "Host",
    "Mark",
    "NodeKind",
    "ObjectKind",
    "Sealed",
    "Window",
    "astype",
    "backend_of",
    "constant",
    "dtype_of",
    "host_dtype",
    "operation_of",
    "promote",
    "route",
]

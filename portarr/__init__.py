"""Write array code once; run it on NumPy, PyTorch, MLX, CuPy, JAX and Dask."""

from portarr.checkpoint.load import load
from portarr.checkpoint.save import save
from portarr.dispatch.arrays import namespace
from portarr.dispatch.device import Device, best_device, devices
from portarr.dispatch.op import op
from portarr.dispatch.routes import Route, explain, record, strict
from portarr.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    DeviceError,
    FallbackError,
    GradientError,
    LeftBehindWarning,
    OverlapWarning,
    PortarrError,
    PortarrWarning,
    PrecisionWarning,
    TieError,
    TreeError,
)
from portarr.transfer.similar import similar
from portarr.transfer.tree import adapt, to_device
from portarr.tree.classify import register_leaf, register_node
from portarr.tree.devices import device_of, synchronize
from portarr.tree.maps import flatten, fmap, fmap_with_path, leaves, unflatten
from portarr.tree.ravel import ravel
from portarr.tree.summary import summary

# isort: split
# ruff: noqa: F403
from portarr import optim
from portarr.fusion.exports import *
from portarr.grad.exports import *
from portarr.ops.exports_dense import *
from portarr.ops.exports_windows import *

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CheckpointError",
    "Device",
    "DeviceError",
    "FallbackError",
    "GradientError",
    "LeftBehindWarning",
    "OverlapWarning",
    "PortarrError",
    "PortarrWarning",
    "PrecisionWarning",
    "Route",
    "TieError",
    "TreeError",
    "adapt",
    "best_device",
    "device_of",
    "devices",
    "explain",
    "flatten",
    "fmap",
    "fmap_with_path",
    "leaves",
    "load",
    "namespace",
    "op",
    "optim",
    "ravel",
    "record",
    "register_leaf",
    "register_node",
    "save",
    "similar",
    "strict",
    "summary",
    "synchronize",
    "to_device",
    "unflatten",
]

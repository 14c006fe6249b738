"""Write array code once; run it on NumPy, PyTorch, MLX, CuPy, JAX and Dask."""

from portarr import linalg, optim, random, special
from portarr.batching.vmap import vmap
from portarr.checkpoint.load import load
from portarr.checkpoint.save import save
from portarr.compiler.compile import compile
from portarr.compiler.fuse import fuse
from portarr.compiler.trap import trap_nans
from portarr.dispatch.arrays import namespace
from portarr.dispatch.device import Device, best_device, devices
from portarr.dispatch.protocol import Namespace
from portarr.dispatch.routes import Route, explain, record, strict
from portarr.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    DeviceError,
    FallbackError,
    GradientError,
    LeftBehindWarning,
    NanError,
    OverlapWarning,
    PortarrError,
    PortarrWarning,
    PrecisionWarning,
    TieError,
    TraceError,
    TreeError,
)
from portarr.flow.callback import callback
from portarr.flow.control import cond, scan, while_loop
from portarr.flow.remat import remat
from portarr.grad.derivatives import jacobian, jvp, vjp
from portarr.grad.gradients import grads_of, stop_gradient, value_and_grad
from portarr.ops.activations import gelu, relu
from portarr.ops.associative_scan import associative_scan
from portarr.ops.attention import attention
from portarr.ops.binary_cross_entropy import binary_cross_entropy
from portarr.ops.bincount import bincount
from portarr.ops.channel_norms import batch_norm, batch_norm_train, group_norm
from portarr.ops.conv import conv, conv_grad
from portarr.ops.conv_transpose import conv_transpose
from portarr.ops.cross_entropy import cross_entropy
from portarr.ops.cumulative import cumulative_logsumexp, cumulative_max, cumulative_min
from portarr.ops.dynamic_slice import dynamic_slice, dynamic_update_slice
from portarr.ops.einsum import einsum
from portarr.ops.fused_activations import (
    elu,
    hardswish,
    leaky_relu,
    log_sigmoid,
    mish,
    sigmoid,
    silu,
    softplus,
)
from portarr.ops.grid_sample import grid_sample
from portarr.ops.interp import interp
from portarr.ops.logsumexp import logsumexp
from portarr.ops.lookup import embedding
from portarr.ops.normalise import layer_norm, log_softmax, rms_norm, softmax
from portarr.ops.over_trees import op
from portarr.ops.pad import pad
from portarr.ops.pool import (
    adaptive_avg_pool,
    adaptive_avg_pool_grad,
    adaptive_max_pool,
    adaptive_max_pool_grad,
    avg_pool,
    avg_pool_grad,
    lp_pool,
    lp_pool_grad,
    max_pool,
    max_pool_grad,
)
from portarr.ops.products import batched_matmul, linear, matmul
from portarr.ops.quantile import median, quantile
from portarr.ops.resize import resize
from portarr.ops.scatter import scatter
from portarr.ops.top_k import top_k
from portarr.random.dropout import dropout
from portarr.special.normal import erf
from portarr.transfer.similar import similar
from portarr.transfer.tree import adapt, to_device
from portarr.tree.classify import register_leaf, register_node
from portarr.tree.devices import device_of, synchronize
from portarr.tree.maps import flatten, fmap, fmap_with_path, leaves, unflatten
from portarr.tree.ravel import ravel
from portarr.tree.summary import summary

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CheckpointError",
    "Device",
    "DeviceError",
    "FallbackError",
    "GradientError",
    "LeftBehindWarning",
    "Namespace",
    "NanError",
    "OverlapWarning",
    "PortarrError",
    "PortarrWarning",
    "PrecisionWarning",
    "Route",
    "TieError",
    "TraceError",
    "TreeError",
    "adapt",
    "adaptive_avg_pool",
    "adaptive_avg_pool_grad",
    "adaptive_max_pool",
    "adaptive_max_pool_grad",
    "associative_scan",
    "attention",
    "avg_pool",
    "avg_pool_grad",
    "batch_norm",
    "batch_norm_train",
    "batched_matmul",
    "best_device",
    "binary_cross_entropy",
    "bincount",
    "callback",
    "compile",
    "cond",
    "conv",
    "conv_grad",
    "conv_transpose",
    "cross_entropy",
    "cumulative_logsumexp",
    "cumulative_max",
    "cumulative_min",
    "device_of",
    "devices",
    "dropout",
    "dynamic_slice",
    "dynamic_update_slice",
    "einsum",
    "elu",
    "embedding",
    "erf",
    "explain",
    "flatten",
    "fmap",
    "fmap_with_path",
    "fuse",
    "gelu",
    "grads_of",
    "grid_sample",
    "group_norm",
    "hardswish",
    "interp",
    "jacobian",
    "jvp",
    "layer_norm",
    "leaky_relu",
    "leaves",
    "linalg",
    "linear",
    "load",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "lp_pool",
    "lp_pool_grad",
    "matmul",
    "max_pool",
    "max_pool_grad",
    "median",
    "mish",
    "namespace",
    "op",
    "optim",
    "pad",
    "quantile",
    "random",
    "ravel",
    "record",
    "register_leaf",
    "register_node",
    "relu",
    "remat",
    "resize",
    "rms_norm",
    "save",
    "scan",
    "scatter",
    "sigmoid",
    "silu",
    "similar",
    "softmax",
    "softplus",
    "special",
    "stop_gradient",
    "strict",
    "summary",
    "synchronize",
    "to_device",
    "top_k",
    "trap_nans",
    "unflatten",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]

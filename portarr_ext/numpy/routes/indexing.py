"""`scatter`, `top_k`, `pad` and `resize` on NumPy."""

from typing import Any

import numpy as np

import portarr as pa
from portarr.ops.resize import resize_grad
from portarr.ops.scatter import COMBINE
from portarr.plugin import HALF, Host, dtype_of, route
from portarr_ext.numpy.host import host, not_floating


def _may_take(x: Host, spare: bool, *read: Host) -> bool:
    """Whether `x` may and can take a result while these arrays are read."""
    tidy = spare and (x.flags.carray or x.flags.farray) and x.dtype.isnative
    return tidy and not any(np.may_share_memory(x, other) for other in read)


@route(pa.scatter, "numpy")
def scatter(x: Host, index: Host, values: Host, axis: int, reduce: str, spare: bool) -> Host:
    key: Any = (*(slice(None),) * axis, np.ascontiguousarray(index))
    half = reduce != "set" and dtype_of(x) in HALF
    y = x.astype(np.float32) if half else np.asarray(x)
    if not (half or _may_take(y, spare, index, values)):
        y = np.array(y, y.dtype.newbyteorder("="), order="C")
    if reduce == "set":
        y[key] = values  # NumPy documents that the last of repeated indices stays
    else:
        with np.errstate(all="ignore"):
            getattr(np, COMBINE[reduce]).at(y, key, np.asarray(values, y.dtype))
    return y.astype(dtype_of(x)) if half else y


@route(pa.pad, "numpy")
def pad(x: Host, widths: Any, mode: Any, value: Any) -> Host:
    if not x.ndim:
        return x.copy()
    options = {"constant_values": np.array(value, x.dtype)} if mode == "constant" else {}
    return np.pad(np.asarray(x), widths, mode, **options)


def _not_combining(
    x: Host, index: Host, values: Host, axis: int, reduce: str, _: bool
) -> str | None:
    return "NumPy's own assignment is as quick" if reduce == "set" else not_floating(x)


_anew, _in_place = host.kernel(pa.scatter), host.kernel(pa.scatter, over={0: 0})


def combine(x: Host, index: Host, values: Host, axis: int, reduce: str, spare: bool) -> Host:
    kernel = _in_place if _may_take(x, spare, index, values) else _anew
    return kernel(x, index, values, axis, reduce, spare)


host.route(pa.scatter, _not_combining, combine)
host.route(pa.top_k, not_floating)
host.route(pa.cumulative_max)
host.route(pa.cumulative_min)
host.route(pa.resize, not_floating)
host.route(resize_grad, not_floating)

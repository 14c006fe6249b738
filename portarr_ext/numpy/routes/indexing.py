"""`scatter`, `top_k`, `pad` and `resize` on NumPy."""

from typing import Any

import numpy as np

import portarr as pa
from portarr.ops.resize import resize_grad
from portarr.ops.scatter import COMBINE
from portarr.plugin import FLOATING, HALF, Host, dtype_of, route
from portarr_ext.host.network import indexing, resize
from portarr_ext.host.views import views


@route(pa.scatter, "numpy")
def scatter(x: Host, index: Host, values: Host, axis: int, reduce: str, spare: bool) -> Host:
    key: Any = (*(slice(None),) * axis, np.ascontiguousarray(index))
    half = reduce != "set" and dtype_of(x) in HALF
    y = x.astype(np.float32) if half else indexing.target(np.asarray(x), spare, index, values)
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


def _not_floating(x: Host, *rest: Any) -> str | None:
    return None if dtype_of(x) in FLOATING else "it is for real floating dtypes"


def _not_combining(
    x: Host, index: Host, values: Host, axis: int, reduce: str, _: bool
) -> str | None:
    return "NumPy's own assignment is as quick" if reduce == "set" else _not_floating(x)


views.route(pa.scatter, indexing.scatter, _not_combining)
views.route(pa.top_k, indexing.top_k, _not_floating)
views.route(pa.resize, resize.resize, _not_floating)
views.route(resize_grad, resize.resize_grad, _not_floating)

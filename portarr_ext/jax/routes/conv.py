"""Convolution on JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import portarr as pa
from portarr.ops.operands import widened
from portarr.plugin import FLOATING, Array, Window, dtype_of, route, wide_dtype
from portarr_ext.jax.namespace import precision
from portarr_ext.padding import shared_out


def _declines(x: Array, w: Array, *_: Any) -> str | None:
    if dtype_of(x) not in FLOATING:
        return "XLA convolves only floating arrays on every device"
    return "an array is empty" if 0 in (x.size, w.size) else None


def _sums(x: Array, w: Array, window: Window, groups: int) -> Array:
    """The convolution without its bias, not yet rounded to half precision."""
    space = "DHW"[: len(window.axes)]
    layout = f"N{space}C" if window.channels_last else f"NC{space}"
    first, padding = shared_out(window, unequal=True)
    widths = [(0, 0), *first, (0, 0)] if window.channels_last else [(0, 0), (0, 0), *first]
    return lax.conv_general_dilated(
        jnp.pad(x, widths) if any(map(any, first)) else x,
        w,
        window.stride,
        padding,
        rhs_dilation=window.dilation,
        dimension_numbers=(layout, f"OI{space}", layout),
        feature_group_count=groups,
        precision=precision(),
        preferred_element_type=wide_dtype(dtype_of(x)),
    )


@route(pa.conv, "jax", declines=_declines)
@functools.partial(jax.jit, static_argnums=(3, 4))
def conv(x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
    y = _sums(x, w, window, groups)
    if bias is not None:
        others = [axis for axis in range(y.ndim) if axis != window.channel_axis]
        y = y + lax.expand_dims(bias.astype(y.dtype), others)
    return y.astype(x.dtype)


@route(pa.conv_grad, "jax", declines=lambda dy, x, w, *_: _declines(x, w))
@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def conv_grad(
    dy: Array, x: Array, w: Array, window: Window, groups: int, needs: tuple[bool, bool]
) -> tuple[Array, Array]:
    pull = jax.vjp(lambda x, w: _sums(widened(x), widened(w), window, groups), x, w)[1]
    dx, dw = pull(widened(dy))
    return dx if needs[0] else None, dw if needs[1] else None

"""Pools on torch: its own kernels where they give our answer, and ours on plain CPU tensors."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from portarr.ops import pool_generic
from portarr.plugin import Array, Window, route
from portarr_ext import pools
from portarr_ext.torch import private
from portarr_ext.torch.distributed import declines_dtensor
from portarr_ext.torch.host import host
from portarr_ext.torch.operands import widened

aten = torch.ops.aten


class _Call(NamedTuple):
    """A window in torch's terms, on two or three axes. `pads` is for `F.pad`, to apply first."""

    size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    ceil_mode: bool
    pads: list[int]


def _call(window: Window, by_hand: bool) -> _Call:
    """The call for a window. torch pads only equal ends of at most half the window by itself."""
    by_hand = by_hand or not all(a.before == a.after <= a.size // 2 for a in window.axes)
    one = [1] * (len(window.axes) == 1)
    return _Call(
        [*one, *window.size],
        [*one, *window.stride],
        [0] * len(one) + [0 if by_hand else axis.before for axis in window.axes],
        [*one, *window.dilation],
        not by_hand and _overhangs(window),
        [n for a in window.axes[::-1] for n in (a.before, max(a.reach, 0))] if by_hand else [],
    )


def _overhangs(window: Window) -> bool:
    return any(axis.reach > axis.after for axis in window.axes)


def _enter(x: Array, window: Window) -> Array:
    """`x` with channels first and two or three spatial axes; widened on a CPU, for its sums."""
    if window.channels_last:
        x = x.movedim(-1, 1)
    if x.ndim == 3:
        x = x.unsqueeze(2)
    return widened(x) if x.is_cpu else x


def _leave(y: Array, x: Array, window: Window) -> Array:
    if x.ndim == 3:
        y = y.squeeze(2)
    return (y.movedim(1, -1) if window.channels_last else y).to(x.dtype)


def _pad(x: Array, pads: list[int], value: float = 0.0) -> Array:
    return F.pad(x, pads, value=value) if any(pads) else x


def _unpad(dx: Array, call: _Call) -> Array:
    return _pad(dx, [-n for n in call.pads])


def _max_call(window: Window) -> _Call:
    # torch gives a window of nothing but its own padding an index outside the input.
    return _call(window, any(axis.dilation > axis.length for axis in window.axes))


def _maxima(x: Array, window: Window, call: _Call) -> tuple[Array, Array]:
    if window.uneven:
        adaptive = aten.adaptive_max_pool2d if x.ndim == 4 else aten.adaptive_max_pool3d
        return adaptive(x, _out(window))
    sliding = aten.max_pool2d_with_indices if x.ndim == 4 else aten.max_pool3d_with_indices
    # Stored channels last in three dimensions, a window of -inf gets an index outside itself.
    y, chosen = sliding(x if x.ndim == 4 else x.flatten().view(x.shape), *call[:5])
    if not any(call.pads[::2]):
        return y, chosen
    # Padding added by hand in front would take the gradient from a real -inf.
    first = torch.zeros((), dtype=chosen.dtype, device=x.device)
    for axis, length in zip(window.axes, x.shape[-len(window.axes) :], strict=True):
        start = torch.arange(axis.out, device=x.device) * axis.stride
        skipped = (-((start - axis.before) // axis.dilation)).clamp(0, axis.size - 1)
        first = first[..., None] * length + start + skipped * axis.dilation
    chosen = torch.where(y == -torch.inf, first, chosen)
    return x.flatten(2).gather(2, chosen.flatten(2)).view(chosen.shape), chosen


def _out(window: Window) -> list[int]:
    return [1, *window.out] if len(window.axes) == 1 else list(window.out)


def max_pool(x: Array, window: Window) -> Array:
    call = _max_call(window)
    planes = _pad(_enter(x, window), call.pads, -torch.inf)
    return _leave(_maxima(planes, window, call)[0], x, window)


def max_pool_grad(dy: Array, x: Array, window: Window) -> Array:
    call = _max_call(window)
    planes = _pad(_enter(x.detach(), window), call.pads, -torch.inf)
    chosen = _maxima(planes, window, call)[1]
    dy, flat = _enter(dy, window).to(planes.dtype), planes.ndim == 4
    if window.uneven:
        back = aten.adaptive_max_pool2d_backward if flat else aten.adaptive_max_pool3d_backward
        return _leave(back(dy, planes, chosen), x, window)
    back = aten.max_pool2d_with_indices_backward if flat else aten.max_pool3d_with_indices_backward
    return _leave(_unpad(back(dy, planes, *call[:5], chosen), call), x, window)


def _avg_call(x: Array, window: Window) -> _Call:
    # In three dimensions torch refuses a window longer than the unpadded input. With ceil_mode,
    # MPS drops or rescales the padding (pool2d_template in mps/operations/Pooling.mm).
    short = len(window.axes) == 3 and any(axis.length < axis.size for axis in window.axes)
    return _call(window, short or max(window.dilation) > 1 or (x.is_mps and _overhangs(window)))


def _along_axes(call: _Call) -> list[tuple[int, int, int, int]]:
    """Each spatial axis's position, with the window's size, stride and dilation along it."""
    return [(i + 2, size, call.stride[i], call.dilation[i]) for i, size in enumerate(call.size)]


def _means(x: Array, call: _Call, count_include_pad: bool = True) -> Array:
    if max(call.dilation) == 1:
        mean = F.avg_pool2d if x.ndim == 4 else F.avg_pool3d
        return mean(x, call.size, call.stride, call.padding, call.ceil_mode, count_include_pad)
    for at, size, stride, gap in _along_axes(call):
        x = x.unfold(at, (size - 1) * gap + 1, stride)[..., ::gap].mean(-1)
    return x


def _means_grad(dy: Array, x: Array, call: _Call, count_include_pad: bool) -> Array:
    if max(call.dilation) == 1:
        back = aten.avg_pool2d_backward if x.ndim == 4 else aten.avg_pool3d_backward
        return back(dy, x, *call[:3], call.ceil_mode, count_include_pad, None)
    for at, size, stride, gap in _along_axes(call):
        shape = (*dy.shape[:at], x.shape[at], *dy.shape[at + 1 :])
        end = (dy.shape[at] - 1) * stride + 1
        starts = range(0, size * gap, gap)
        dy = sum(aten.slice_backward(dy, shape, at, k, k + end, stride) for k in starts) / size
    return dy


def _rescaled(y: Array, planes: Array, window: Window, call: _Call, include: bool) -> Array:
    """Means over padding added by hand, corrected for the part of it that must not count."""
    if not any(call.pads):
        return y
    counted = [n for a in window.axes[::-1] for n in (a.before, min(a.after, max(a.reach, 0)))]
    ones = torch.ones((1, 1, *planes.shape[2:]), dtype=y.dtype, device=y.device)
    mask = _pad(ones, counted, float(include))
    share = _means(_pad(mask, [a - b for a, b in zip(call.pads, counted, strict=True)]), call)
    return y / torch.where(share == 0, 1, share)


def avg_pool(x: Array, window: Window, count_include_pad: bool = True) -> Array:
    planes = _enter(x, window)
    if all(a.out == 1 and a.size == a.length and not (a.before or a.after) for a in window.axes):
        return _leave(planes.mean(list(range(2, planes.ndim)), keepdim=True), x, window)
    if window.large and not torch.compiler.is_compiling():  # one running total would drift
        return pool_generic.avg_pool.generic(x, window, count_include_pad)
    if window.uneven:
        adaptive = F.adaptive_avg_pool2d if planes.ndim == 4 else F.adaptive_avg_pool3d
        return _leave(adaptive(planes, _out(window)), x, window)
    call = _avg_call(x, window)
    y = _means(_pad(planes, call.pads), call, count_include_pad)
    return _leave(_rescaled(y, planes, window, call, count_include_pad), x, window)


def avg_pool_grad(dy: Array, x: Array, window: Window, count_include_pad: bool = True) -> Array:
    planes = _enter(x.detach(), window)
    dy = _enter(dy, window).to(planes.dtype)
    if window.uneven:
        return _leave(private.adaptive_mean_grads[planes.ndim - 2](dy, planes), x, window)
    call = _avg_call(x, window)
    dy = _rescaled(dy, planes, window, call, count_include_pad)
    dx = _means_grad(dy, _pad(planes, call.pads), call, count_include_pad)
    return _leave(_unpad(dx, call), x, window)


def _declines(x: Array, window: Window) -> str | None:
    if reason := declines_dtensor(x):
        return reason
    if not x.is_floating_point() or 0 in x.shape:
        return "torch pools only floating tensors that are not empty"
    if x.is_mps and window.uneven:
        # It raises, or uses one window for all (set_kernel_params in AdaptivePooling.mm).
        return "MPS has no adaptive pool for sizes that do not divide the input's"
    return None


for _function, _run, _unless in pools.routes(
    max_pool, avg_pool, max_pool_grad, avg_pool_grad, _declines
):
    route(_function, "torch", declines=_unless)(_run)

host.route_pools()

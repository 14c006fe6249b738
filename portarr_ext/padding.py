"""Which of a convolution's padding a library can be trusted with.

Given windows that see nothing but padding, oneDNN crashes, XLA's gradient counts elements that no
window reads, and MLX's is cropped twice. Given a window longer than the input, MLX may write past
the end of its result (slow_conv_2D in mlx/backend/cpu/conv.cpp).
"""

from portarr.plugin import Axis, Window

Widths = list[tuple[int, int]]


def _degenerate(axis: Axis) -> bool:
    return axis.span > axis.length or max(axis.before, axis.after) >= axis.span


def shared_out(window: Window, unequal: bool = False) -> tuple[Widths, Widths]:
    """For each axis, the zeros to add first, and the padding that is then left for the library.

    That is the same at both ends, unless the library takes `unequal` padding.
    """
    first, left = [], []
    for axis in window.axes:
        both = min(axis.before, axis.after)
        kept = (axis.before, axis.after) if unequal else (both, both)
        before, after = (0, 0) if _degenerate(axis) else kept
        first.append((axis.before - before, axis.after - after))
        left.append((before, after))
    return first, left

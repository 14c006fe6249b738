"""Letting `array * x` reach a stand-in `x`, and `dtype == x` answer for any `x`.

MLX's operators raise for an operand that they do not know, and an instance of a subclass that is
no real array aborts the process. So they are wrapped, for just as long as stand-ins are in use.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr_ext.mlx.private import make_mutable
from portarr_ext.patches import Patch

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_NAMES = [f"__{name}__" for name in f"{_ARITHMETIC} lt le gt ge eq ne".split()]

make_mutable(mx.array)
make_mutable(mx.Dtype)
_equal = mx.Dtype.__eq__
# It raises for None, and so does array-API code that asks `dtype in (None, xp.float32)`.
mx.Dtype.__eq__ = lambda self, other: type(other) is mx.Dtype and _equal(self, other)

_strangers: set[type] = set()


def _giving_way(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: NotImplemented if type(other) in _strangers else method(self, other)


_PATCH = Patch(mx.array, dict.fromkeys(_NAMES, _giving_way))


def giving_way(stand_in: type) -> Patch:
    _strangers.add(stand_in)
    return _PATCH

"""Letting `array * x` reach a stand-in `x`, and `dtype == x` answer for any `x`.

MLX's operators raise for an operand that they do not know, and an instance of a subclass that is
no real array aborts the process. So they are wrapped, for just as long as stand-ins are in use.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_NAMES = [f"__{name}__" for name in f"{_ARITHMETIC} lt le gt ge eq ne".split()]
_OWN = {name: vars(mx.array)[name] for name in _NAMES}

_equal = mx.Dtype.__eq__
# It raises for None, and so does array-API code that asks `dtype in (None, xp.float32)`.
mx.Dtype.__eq__ = lambda self, other: type(other) is mx.Dtype and _equal(self, other)

_lock = threading.Lock()
_strangers: list[type] = []


def _wrapped(own: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: NotImplemented if type(other) in _strangers else own(self, other)


_WRAPPED = {name: _wrapped(own) for name, own in _OWN.items()}


def _install(operators: dict[str, Any]) -> None:
    for name, operator in operators.items():
        setattr(mx.array, name, operator)


@contextmanager
def giving_way(stand_in: type) -> Iterator[None]:
    with _lock:
        if not _strangers:
            _install(_WRAPPED)
        _strangers.append(stand_in)
    try:
        yield
    finally:
        with _lock:
            _strangers.remove(stand_in)
            if not _strangers:
                _install(_OWN)

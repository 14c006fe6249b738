"""A Python number that is an input of a program, so that a new value needs no new capture."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.interpreter import Traced, Type
from portarr.dispatch.registry import backend_of, find_backend

_PLAIN = (bool, int, float, complex, np.number, np.bool_)


def _operator(f: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: "Late", *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        if all(isinstance(x, _PLAIN) for x in others):
            return Late.apply(f, *args)
        if isinstance(others[0], Traced) or not find_backend(others[0]):
            return NotImplemented
        return f(*(x if x is self else self.numbers.lift(x) for x in args))

    return method


def _both_ways(f: Callable[..., Any]) -> tuple[Any, Any]:
    return _operator(f), _operator(f, reflected=True)


def _reading(f: Callable[..., Any]) -> Any:
    return lambda self, *args: self.numbers.relied_on(Late.apply(f, self, *args))


class Late:
    """Stands for a number while a function is captured, and passes for one with `isinstance`.

    Arithmetic on it is noted, to be done again in Python before each run. What reads it, as `if`
    and `math.sqrt` do, gets the present answer, and the program holds only while that stays.
    """

    __slots__ = ("numbers", "position", "value")

    def __init__(self, numbers: Any, position: int, value: Any) -> None:
        self.numbers, self.position, self.value = numbers, position, value

    @staticmethod
    def apply(f: Callable[..., Any], *args: Any) -> Any:
        """`f(*args)`, which is late if an argument is. `f` must depend on nothing else."""
        for x in args:
            if type(x) is Late:
                return x.numbers.computed(f, args)
        return f(*args)

    @property
    def kind(self) -> type:
        return type(self.value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def as_array(self, made: Type) -> Array:
        """An array that is full of this number."""
        x = self.numbers.array_of(self, made.dtype)
        xp = backend_of(x).xp
        return xp.astype(xp.broadcast_to(x, made.shape), x.dtype) if made.shape else x

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __neg__, __pos__, __abs__ = _operator(operator.neg), _operator(operator.pos), _operator(abs)

    __bool__, __int__, __index__ = _reading(bool), _reading(int), _reading(operator.index)
    __float__, __complex__, __hash__ = _reading(float), _reading(complex), _reading(hash)
    __round__, __floor__, __ceil__ = _reading(round), _reading(math.floor), _reading(math.ceil)
    __trunc__, __format__, __str__ = _reading(math.trunc), _reading(format), _reading(str)

    def __repr__(self) -> str:
        return repr(self.value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.numbers.relied_on(self), name)

    def __deepcopy__(self, memo: Any = None) -> "Late":
        return self

    __copy__ = __deepcopy__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.numbers.relied_on(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if all(isinstance(x, _PLAIN) for x in args):
            return Late.apply(ufunc, *args)
        lifted = [self.numbers.lift(x) if find_backend(x) else x for x in args]
        first = next(x for x in lifted if isinstance(x, Traced))
        return first.__array_ufunc__(ufunc, method, *lifted)  # type: ignore[attr-defined]

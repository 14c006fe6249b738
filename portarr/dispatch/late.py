"""A Python number that is an input of a program, so that a new value needs no new capture."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from portarr.dispatch.backend import Array
from portarr.dispatch.cache import cached_property
from portarr.dispatch.interpreter import Traced, Type
from portarr.dispatch.lines import user_line
from portarr.dispatch.registry import backend_of, find_backend
from portarr.dispatch.source import Source, listed
from portarr.errors import TraceError

_PLAIN = (bool, int, float, complex, np.number, np.bool_)


def _operator(f: Callable[..., Any], reflected: bool = False) -> Any:
    def method(self: "Late", *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        if all(isinstance(x, _PLAIN) for x in others):
            return Late.apply(f, *args)
        if isinstance(others[0], Traced) or not find_backend(others[0]):
            return NotImplemented
        return f(*(x if x is self else self.numbers.owner.lift(x) for x in args))

    return method


def _both_ways(f: Callable[..., Any]) -> tuple[Any, Any]:
    return _operator(f), _operator(f, reflected=True)


def _reading(f: Callable[..., Any]) -> Any:
    return lambda self, *args: Late.read(Late.apply(f, self, *args))


class Late:
    """A stand-in for a number while a function is captured. `isinstance` takes it for one.

    Arithmetic on it is noted, to be done again in Python before each run. What reads it, as `if`
    and `math.sqrt` do, gets the present answer, and the program holds only while that stays.
    """

    __slots__ = ("numbers", "position", "value")

    def __init__(self, numbers: "Numbers", position: int, value: Any) -> None:
        self.numbers, self.position, self.value = numbers, position, value

    @staticmethod
    def apply(f: Callable[..., Any], *args: Any) -> Any:
        """`f(*args)`, which is late if an argument is. `f` must depend on nothing else."""
        for x in args:
            if type(x) is Late:
                return x.numbers.computed(f, args)
        return f(*args)

    @staticmethod
    def read(x: Any) -> Any:
        """The present value of `x`, if it is late. The program holds only while that stays."""
        return x.numbers.relied_on(x) if type(x) is Late else x

    @property
    def kind(self) -> type:
        return type(self.value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def as_array(self, made: Type) -> Array:
        """An array that is full of this number."""
        x = self.numbers.owner.array_of(self, made.dtype)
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

    __repr__ = _reading(repr)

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
        lifted = [self.numbers.owner.lift(x) if find_backend(x) else x for x in args]
        first = next(x for x in lifted if isinstance(x, Traced))
        return first.__array_ufunc__(ufunc, method, *lifted)  # type: ignore[attr-defined]


class Count(int):
    """An integer that is an input of a program as a float is, such as an optimiser's step."""

    __slots__ = ()


def as_inputs(numbers: Iterable[Any]) -> list[Any]:
    """These numbers, with each int marked as an input of a program, as any float is."""
    return [Count(number) if type(number) is int else number for number in numbers]


def from_input(number: Any) -> Any:
    """A number without the mark that `as_inputs` gives it."""
    return int(number) if type(number) is Count else number


def check_counts_advance(name: str, arrays: Sequence[Array]) -> None:
    """Raise if a jit is recording work on these arrays, and would repeat it at one step count."""
    if jit := backend_of(arrays[0]).recorder(arrays):
        raise TraceError(
            f"{user_line()}: {name} is under {jit}, which would repeat one step count and "
            "learning rate; use portarr.compile in its place, with the state as an argument"
        )


def _token(x: Any) -> Any:
    if type(x) is Late:
        return x.position
    return (type(x), repr(x)) if isinstance(x, _PLAIN) or type(x) is str else (id(x),)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and (repr(a) == repr(b) if type(a) is float else a == b))


class Numbers:
    """The arithmetic that a function did on its late numbers, and the values that it relied on."""

    def __init__(self, given: Sequence[Any], owner: Any) -> None:
        """`owner` has `array_of(late, dtype)`, and `lift(array)`, which both give stand-ins."""
        self.owner = owner
        self.given = [Late(self, i, value) for i, value in enumerate(given)]
        self._all = list(self.given)
        self.relied: dict[int, Any] = {}
        self._steps: list[tuple[Callable[..., Any], Sequence[Any]]] = []
        self._made: dict[Hashable, Late] = {}

    def computed(self, f: Callable[..., Any], args: Sequence[Any]) -> Any:
        """`f(*args)` as a late number, noted for `again`. Once closed, it is a plain number."""
        present = [x.value if type(x) is Late else x for x in args]
        if self.owner is None:
            return f(*present)
        key = f, *map(_token, args)
        if key not in self._made:
            try:
                self._made[key] = Late(self, len(self._all), f(*present))
            except Exception:  # what the function does about it holds only for these numbers
                self.relied |= {x.position: x.value for x in args if type(x) is Late}
                raise
            self._all.append(self._made[key])
            self._steps.append((f, args))
        return self._made[key]

    def relied_on(self, late: Late) -> Any:
        """The present value of `late`, noted as one that the program needs unchanged."""
        if self.owner is not None:
            self.relied[late.position] = late.value
        return late.value

    @property
    def values(self) -> list[Any]:
        """The value at each position, as it was when the function was followed."""
        return [x.value for x in self._all]

    @property
    def read(self) -> set[int]:
        """The positions that something which was relied on depends on."""
        return self.sources(self.relied)

    def sources(self, positions: Iterable[int]) -> set[int]:
        """These positions, and those that they are computed from."""
        found = set(positions)
        for position, (_, args) in reversed([*enumerate(self._steps, len(self.given))]):
            if position in found:
                found.update(x.position for x in args if type(x) is Late)
        return found

    def close(self) -> None:
        """From now on, a late number that was kept is just its value."""
        self.owner, self._made = None, {}

    @cached_property
    def again(self) -> Callable[[Sequence[Any]], list[Any] | None]:
        """A function from other given numbers to the value at each position.

        It gives None if the captured function might go otherwise. An error counts as that, and
        comes again from the user's line when the function is called.
        """
        source, names = Source("given"), [f"n{position}" for position in range(len(self._all))]
        same = source.constant(_same)
        source.add(f"{listed(names[: len(self.given)])} = given")
        for position, name in enumerate(names):
            if position >= len(self.given):
                f, args = self._steps[position - len(self.given)]
                given = (names[x.position] if type(x) is Late else source.constant(x) for x in args)
                source.add(f"{name} = {source.constant(f)}({', '.join(given)})")
            if position in self.relied:
                value = source.constant(self.relied[position])
                source.require(f"{name} is {value} or {same}({name}, {value})")
        return source.function(listed(names), on_error=lambda error: None)

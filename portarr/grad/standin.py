"""The arrays that a function sees while the tape records it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

from portarr.dispatch.backend import Array
from portarr.errors import GradientError
from portarr.grad.graph import Node

ON_PURPOSE = "take portarr.stop_gradient(x) first if no gradient should flow"


class _NoAttribute(GradientError, AttributeError):
    pass


def written_in_place(how: str) -> GradientError:
    return GradientError(
        f"{how} is an in-place write, which the tape cannot follow; make a new array, as with "
        "x = x + y, xp.where or xp.concat"
    )


def _binary(name: str, swapped: bool = False) -> Callable[..., Any]:
    def method(self: "StandIn", other: Any) -> Any:
        function = getattr(self.tape.xp, name)
        return function(other, self) if swapped else function(self, other)

    return method


def _augmented(symbol: str, plain: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "StandIn", other: Any) -> Any:
        # `loss += penalty` makes a new scalar on NumPy too, so it writes to nothing.
        if self.shape == () and self.tape_node.pull is not None:
            return plain(self, other)
        raise written_in_place(f"x {symbol} y")

    return method


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.tape.xp, name)(self, *args, **kwargs)


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: "StandIn", axis: Any = None, **options: Any) -> Any:
        return getattr(self.tape.xp, name)(self, axis=axis, **options)

    return method


def _leaving(how: str) -> Callable[..., NoReturn]:
    def method(self: "StandIn", *args: Any, **kwargs: Any) -> NoReturn:
        raise GradientError(
            f"{how} would take an array off the tape and lose its gradient; compute with "
            f"portarr.namespace(x), return it with has_aux=True, or {ON_PURPOSE}"
        )

    return method


class StandIn:
    """An array whose uses are recorded. Each backend's tape has a subclass of its own."""

    tape: Any
    primal: Array
    tape_node: Node
    tape_run: Any

    __setattr__ = object.__setattr__  # the backend's class, a second base, may be frozen

    @property
    def shape(self) -> Any:
        return self.primal.shape

    @property
    def ndim(self) -> Any:
        return self.primal.ndim

    @property
    def size(self) -> Any:
        return self.primal.size

    @property
    def dtype(self) -> Any:
        return self.primal.dtype

    @property
    def device(self) -> Any:
        return self.primal.device

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.tape.xp.matrix_transpose(self)

    def __repr__(self) -> str:
        return f"<on the tape: {self.primal!r}>"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        return format(self.primal, spec)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[i, ...] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return self.tape.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise written_in_place("x[...] = y")

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __lt__, __le__ = _binary("less"), _binary("less_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_equal")
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")
    __neg__, __pos__, __abs__ = _forwarded("negative"), _forwarded("positive"), _forwarded("abs")

    __iadd__, __isub__ = _augmented("+=", operator.add), _augmented("-=", operator.sub)
    __imul__, __itruediv__ = _augmented("*=", operator.mul), _augmented("/=", operator.truediv)
    __ipow__, __imatmul__ = _augmented("**=", operator.pow), _augmented("@=", operator.matmul)
    __imod__, __ifloordiv__ = _augmented("%=", operator.mod), _augmented("//=", operator.floordiv)

    # The standard has no methods, but the arrays of nearly every library have these.

    sum, mean, prod, max, min = map(_reduction, ("sum", "mean", "prod", "max", "min"))
    argmax, argmin = map(_reduction, ("argmax", "argmin"))
    astype, clip = map(_forwarded, ("astype", "clip"))

    def reshape(self, *shape: Any) -> Any:
        return self.tape.xp.reshape(self, _spread(shape))

    def ravel(self) -> Any:
        return self.reshape(-1)

    flatten = ravel

    def transpose(self, *axes: Any) -> Any:
        return self.tape.xp.permute_dims(self, _spread(axes or range(self.ndim)[::-1]))

    def copy(self, memo: Any = None) -> Self:
        return self

    __copy__ = __deepcopy__ = copy

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.tape.xp

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.tape.from_numpy(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.tape.from_numpy(function, args, kwargs)

    __array__, __dlpack__ = _leaving("np.asarray(x)"), _leaving("from_dlpack(x)")
    __float__, __complex__ = _leaving("float(x)"), _leaving("complex(x)")
    __int__, __bool__ = _leaving("int(x)"), _leaving("bool(x)")
    item, tolist = _leaving("x.item()"), _leaving("x.tolist()")
    __reduce_ex__ = _leaving("pickling")

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoAttribute(
            f"an array on the tape has no attribute {name!r}; use the functions of "
            f"portarr.namespace(x), with x being that array, or {ON_PURPOSE}"
        )


def _spread(values: Any) -> tuple[Any, ...]:
    """The sizes or axes of a method that takes them either one by one or as a sequence."""
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values)


def stand_in_class(tape: Any, array_type: type) -> type[StandIn]:
    """The class of the stand-ins for arrays of `array_type`."""
    # In `constant * x`, libraries that follow NumPy's protocols give way to `x`. Others may raise
    # first, as array_api_strict does, unless `x` is of a subclass: then Python asks `x` first.
    heap, base = 1 << 9, 1 << 10
    extensible = array_type.__flags__ & (heap | base) == heap | base
    gives_way = getattr(array_type, "__array_ufunc__", None) is not None
    bases = (StandIn, array_type) if extensible and not gives_way else (StandIn,)
    return type("StandIn", bases, {"tape": tape})

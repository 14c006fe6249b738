"""The array that a function sees while an interpreter follows it."""

import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn

from portarr.dispatch.backend import Array, Wrapper
from portarr.dispatch.interpreter import Interpreter, Traced, current, site_of
from portarr.dispatch.registry import find_backend
from portarr.dispatch.watching import run_ours
from portarr.errors import ArgumentError, ArgumentTypeError, PortarrError
from portarr.standard import creation, elementwise, manipulation, products, statistics
from portarr.standard.constants import Constants, is_constant, real
from portarr.standard.indexing import Selection, assigned
from portarr.standard.numpy_spellings import from_numpy
from portarr.standard.operands import SCALARS, cast, copy, kind_of

UNKNOWN = (-1,)
"""The shape of a stand-in that serves arrays of any shape. Reading it raises `NeedsShape`."""


class NeedsShape(Exception):
    """The code asked for a shape that is `UNKNOWN`."""


class Memory(list["weakref.ref[StandIn]"]):
    """The stand-ins that would be views of one another, if they were NumPy's arrays."""

    borrowed = False
    """Whether the memory is the caller's."""


def _is_operand(x: Any) -> bool:
    known = type(x) in SCALARS or isinstance(x, Traced | int | float | complex | list | tuple)
    return known or find_backend(x) is not None or hasattr(x, "__array_interface__")


def _binary(function: Callable[..., Any]) -> Any:
    def method(self: "StandIn", other: Any) -> Any:
        is_operand = type(other) is type(self) or _is_operand(other)
        return run_ours(function, self, other) if is_operand else NotImplemented

    return method


def _arithmetic(function: Callable[..., Any], in_place: Callable[..., Any]) -> tuple[Any, Any, Any]:
    """An operator, its reflection and its augmented assignment."""

    def reflected(self: "StandIn", other: Any) -> Any:
        return run_ours(function, other, self) if _is_operand(other) else NotImplemented

    def augmented(self: "StandIn", other: Any) -> Any:
        # NumPy's 0-d results are scalars, so `loss += penalty` writes to nothing.
        if not self.type.shape and self.memory is None:
            return function(self, other)
        if self._writes_through(other):
            self.held = in_place(self.held, real(other))
            return self
        return self._succeeded_by(function(self, other))

    return _binary(function), reflected, augmented


def _method(function: Callable[..., Any]) -> Any:
    def method(self: "StandIn", *args: Any, **options: Any) -> Any:
        return getattr(self.stand_ins.xp, function.__name__)(self, *args, **options)

    return method


def _reading(how: str, f: Callable[..., Any]) -> Any:
    def method(self: "StandIn", *args: Any, **options: Any) -> Any:
        return f(self.interpreter.read(self, how), *args, **options)

    return method


def _selected(x: Array, key: Any) -> Any:
    return Selection(x, key).of(x)


def _host(x: Array) -> Any:
    return site_of(x).backend.to_host(x)


class StandIn(Traced):
    """An array whose uses go to its interpreter. Each backend has a subclass that names it.

    A write gives it a new value. Any other name or view that NumPy would have shown the write to
    is *spoilt*, and raises if it is used.
    """

    stand_ins: ClassVar[Wrapper]
    source: tuple["StandIn", Any] | None = None
    """The array and the key of which this one is a view, if indexing made it."""
    spoilt_by: Interpreter | None = None
    frozen = False
    """Whether it stands for an array that says of itself that it does not train."""

    __setattr__ = object.__setattr__  # the library's class, a second base, may be frozen
    __array_priority__ = 1000

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.type.shape
        if shape == UNKNOWN:
            raise NeedsShape
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return statistics.count_of(self, None)

    @property
    def dtype(self) -> Any:
        return self.stand_ins.dtype(self.type.dtype)

    @property
    def device(self) -> Any:
        return self.stand_ins.inner.native_device(self.interpreter.place(self))

    T = property(manipulation.permute_dims)
    mT = property(manipulation.matrix_transpose)

    def __repr__(self) -> str:
        interpreter = self.spoilt_by or self.interpreter
        return f"<{self.type} inside {interpreter.name}: {self.held!r}>"

    __str__ = __repr__

    def __format__(self, spec: str) -> str:
        x: Any = self
        while isinstance(x, Traced) and x.interpreter.lenient:
            x = x.held
        return repr(self) if isinstance(x, Traced) else format(x, spec)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        y = run_ours(_selected, self, key)
        y.source = None if y.memory is None else (self, key)
        return y

    # Writes

    def viewed_by(self, view: Any) -> None:
        (self.memory or self._shared()).append(weakref.ref(view))
        view.memory = self.memory

    def _shared(self) -> Memory:
        if self.memory is None:
            self.memory = Memory([weakref.ref(self)])
        return self.memory

    def borrowed(self, from_the_caller: bool = True) -> "StandIn":
        """Note that this stands for an array that others hold, and return it."""
        self._shared().borrowed = from_the_caller
        return self

    def _writes_through(self, *operands: Any) -> bool:
        """Whether a write can be made to the real array, as it is all constants."""
        innermost = current.get()
        allowed = self.stand_ins.inner.mutable and (innermost is None or innermost.lenient)
        return allowed and is_constant((self, *operands))

    def _claim(self, new: "StandIn") -> None:
        """Spoil the other views of this array's memory, which is about to hold `new`."""
        if self.memory is not None and self.memory.borrowed:
            raise _follower(new).overwritten(
                "an in-place write, such as x[i] = v or x += y, would change the caller's array; "
                "write to a copy, made with xp.asarray(x, copy=True)"
            )
        for reference in self.memory or ():
            if (other := reference()) is not None and other is not self:
                other._spoil(_follower(new))
        self.memory = None

    def overwritten_by(self, new: "StandIn") -> None:
        """Take the value of `new`, as the caller has allowed."""
        self.borrowed(False)._claim(new)
        self.held = new.held
        self.borrowed()

    def _spoil(self, by: Interpreter) -> None:
        if self.spoilt_by is None:
            self.spoilt_by, self._was = by, vars(self).pop("interpreter")

    def _succeeded_by(self, new: "StandIn") -> "StandIn":
        (shape, dtype), made = self.type, new.type
        if made.shape != shape:
            raise ArgumentError(f"an in-place operator cannot change shape {shape} to {made.shape}")
        if kind_of(made.dtype) > kind_of(dtype):
            raise ArgumentTypeError(f"an in-place operator cannot change {dtype} to {made.dtype}")
        new = cast(new, dtype)
        self._claim(new)
        self._spoil(_follower(new))
        new.source = self.source
        return new

    def __setitem__(self, key: Any, values: Any) -> None:
        source = values.source if isinstance(values, StandIn) else None
        if self.spoilt_by and source and source[0] is self and source[1] is key:
            self.interpreter, self.spoilt_by = self._was, None  # the second half of `x[key] += y`
        if self._writes_through(key, values):
            self.held[real(key)] = real(values)
            return
        new = assigned(self, key, values)
        self._claim(new)
        self.interpreter, self.held, self.node = new.interpreter, new.held, new.node

    # Operators

    __add__, __radd__, __iadd__ = _arithmetic(elementwise.add, operator.iadd)
    __sub__, __rsub__, __isub__ = _arithmetic(elementwise.subtract, operator.isub)
    __mul__, __rmul__, __imul__ = _arithmetic(elementwise.multiply, operator.imul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(elementwise.divide, operator.itruediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(
        elementwise.floor_divide, operator.ifloordiv
    )
    __mod__, __rmod__, __imod__ = _arithmetic(elementwise.remainder, operator.imod)
    __pow__, __rpow__, __ipow__ = _arithmetic(elementwise.pow, operator.ipow)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(products.matmul, operator.imatmul)
    __and__, __rand__, __iand__ = _arithmetic(elementwise.bitwise_and, operator.iand)
    __or__, __ror__, __ior__ = _arithmetic(elementwise.bitwise_or, operator.ior)
    __xor__, __rxor__, __ixor__ = _arithmetic(elementwise.bitwise_xor, operator.ixor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(
        elementwise.bitwise_left_shift, operator.ilshift
    )
    __rshift__, __rrshift__, __irshift__ = _arithmetic(
        elementwise.bitwise_right_shift, operator.irshift
    )
    __lt__, __le__ = _binary(elementwise.less), _binary(elementwise.less_equal)
    __gt__, __ge__ = _binary(elementwise.greater), _binary(elementwise.greater_equal)
    __eq__, __ne__ = _binary(elementwise.equal), _binary(elementwise.not_equal)
    __neg__, __pos__ = elementwise.negative, elementwise.positive
    __abs__, __invert__ = elementwise.abs, elementwise.bitwise_invert

    # The standard has no methods, but the arrays of nearly every library have these.

    sum, prod, mean = map(_method, (statistics.sum, statistics.prod, statistics.mean))
    max, min = _method(statistics.max), _method(statistics.min)
    any, all = _method(statistics.any), _method(statistics.all)
    argmax, argmin = _method(statistics.argmax), _method(statistics.argmin)
    astype, clip = _method(creation.astype), _method(elementwise.clip)
    squeeze, conj = _method(manipulation.squeeze), _method(elementwise.conj)
    real, imag = property(elementwise.real), property(lambda self: self.stand_ins.xp.imag(self))

    def reshape(self, *shape: Any) -> Any:
        return manipulation.reshape(self, _spread(shape))

    def ravel(self) -> Any:
        return self.reshape(-1)

    def flatten(self) -> Any:
        return copy(self.reshape(-1))

    def transpose(self, *axes: Any) -> Any:
        return manipulation.permute_dims(self, _spread(axes) if axes else None)

    def copy(self, memo: Any = None) -> Any:
        return copy(self)

    __copy__ = __deepcopy__ = copy

    def to_device(self, device: Any, /, *, stream: Any = None) -> Any:
        return self.stand_ins.xp.asarray(self, device=device)

    # Other libraries

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return self.stand_ins.xp

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return from_numpy(self, function, args, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return from_numpy(self, function, args, options)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        x = self.interpreter.read(self, "from_dlpack(x)")
        return x.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device, copy=copy)

    __array__ = _reading(
        "np.asarray(x)", lambda x, *args, **options: _host(x).__array__(*args, **options)
    )
    __dlpack_device__ = _reading("from_dlpack(x)", lambda x: x.__dlpack_device__())
    __float__, __complex__ = _reading("float(x)", float), _reading("complex(x)", complex)
    __int__, __index__ = _reading("int(x)", int), _reading("an index or a size", operator.index)
    __bool__ = _reading("bool(x), as in `if x`,", bool)
    item = _reading("x.item()", lambda x, *args: _host(x).item(*args))
    tolist = _reading("x.tolist()", lambda x: _host(x).tolist())
    __reduce_ex__ = _reading("pickling", lambda x, protocol: x.__reduce_ex__(protocol))

    def __getattr__(self, name: str) -> Any:
        if name == "interpreter" and self.spoilt_by is not None:
            raise self.spoilt_by.overwritten(
                "an array was changed in place, as by a += b or a[i] = b, and then used by another "
                "name or view, which not every backend would show the change to; make a new "
                "array, as with a = a + b, or take the view after the write"
            )
        if name.startswith("__") or name == "interpreter":
            raise AttributeError(name)
        follower = _follower(self)
        if follower.lenient and is_constant(self):
            return getattr(self.held, name)
        _no_attribute(follower, name)


def _follower(x: Traced) -> Interpreter:
    """The interpreter that answers for what is done to `x`."""
    interpreter = x.interpreter
    return (current.get() or interpreter) if type(interpreter) is Constants else interpreter


_missing: dict[type, type[PortarrError]] = {}


def _no_attribute(interpreter: Interpreter, name: str) -> NoReturn:
    error = interpreter.refusal(
        f"an array inside {interpreter.name} has no attribute {name!r}; use the functions of "
        "portarr.namespace(x), with x being that array"
    )
    # `hasattr` must go on working.
    if type(error) not in _missing:
        _missing[type(error)] = type(type(error).__name__, (type(error), AttributeError), {})
    raise _missing[type(error)](*error.args)


def _spread(values: Any) -> tuple[Any, ...]:
    """The sizes or axes of a method that takes them either one by one or as a sequence."""
    return tuple(values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values)

"""The standard's functions that make arrays, or give one another dtype or device."""

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Array, Host
from portarr.dispatch.device import default_place
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.interpreter import Site, Type, site_of, type_of
from portarr.dispatch.late import Late
from portarr.dispatch.namespace import FROM_ARRAYS, place_on
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentError
from portarr.primitives import elementwise as each
from portarr.primitives import shapes
from portarr.standard import elementwise, operands
from portarr.standard.manipulation import broadcast_to, concat, expand_dims, span
from portarr.standard.operands import (
    FLOAT_KIND,
    INT_KIND,
    SCALARS,
    as_operand,
    cast,
    default_dtype,
    filled,
    from_python,
    held,
    kind_of,
    kind_of_number,
    named,
    shape_of,
    standard,
)
from portarr.transfer.array import move

F = TypeVar("F", bound=Callable[..., Any])

ON_A_SITE: dict[str, Callable[..., Any]] = {}
"""The functions that may be given no array. Each takes a `Site` first, in place of `device=`."""


def _on_a_site(function: F) -> F:
    ON_A_SITE[("fft." if "fft" in function.__name__ else "") + function.__name__] = function
    return function


def _dtype(site: Site, dtype: Any, kind: int = FLOAT_KIND) -> str:
    return default_dtype(site, kind) if dtype is None else named(site, dtype)


def moved(x: Array, site: Site) -> Array:
    """`x` at another place of its backend; `x` itself if it is there."""
    here = site_of(x).place
    if site.place is None or here in (site.place, None):
        return x
    return shapes.move(x, shapes.Destination(site.place, type_of(x).dtype))


def _site(x: Array, device: Any) -> Site:
    site = site_of(x)
    return site if device is None else Site(site.backend, place_on(site.backend, device))


@_on_a_site
def asarray(site: Site, obj: Any, /, dtype: Any = None, *, copy: bool | None = None) -> Array:
    name = None if dtype is None else named(site, dtype)
    if not find_backend(obj):
        if copy is False:
            raise ArgumentError(
                f"a {type(obj).__name__} is no array without a copy; leave out copy=False"
            )
        return from_python(site, obj, name)
    name = name or held(site, type_of(obj).dtype)
    if site_of(obj).backend is site.backend:
        x = moved(cast(obj, name), site)
    elif isinstance(obj, np.ndarray):
        x = from_python(site, obj, name)
    else:
        x = move(obj, site.backend, site.place or default_place(site.backend), name, None)
    if copy is False and x is not obj:
        raise ArgumentError("asarray cannot change a dtype or a device with copy=False")
    return operands.copy(x) if copy and x is obj else x


@_on_a_site
def from_dlpack(site: Site, x: Any, /, *, copy: bool | None = None) -> Array:
    return asarray(site, x if find_backend(x) else np.from_dlpack(x), copy=copy)


@standard
def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    x = as_array(x)
    y = moved(cast(x, named(site_of(x), dtype)), _site(x, device))
    return operands.copy(x) if copy and y is x else y


@_on_a_site
def full(site: Site, shape: Any, fill_value: Any, dtype: Any = None) -> Array:
    fill, sizes = as_operand(fill_value, site), shape_of(shape)
    if type(fill) not in SCALARS:
        return operands.copy(broadcast_to(asarray(site, fill, dtype), sizes))
    made = Type(sizes, _dtype(site, dtype, kind_of_number(fill)))
    if type(fill) is Late:
        return fill.as_array(made)
    return shapes.full(site, made, operands.as_number(fill, made.dtype))


@_on_a_site
def zeros(site: Site, shape: Any, dtype: Any = None) -> Array:
    return full(site, shape, 0.0, dtype)


@_on_a_site
def ones(site: Site, shape: Any, dtype: Any = None) -> Array:
    return full(site, shape, 1.0, dtype)


@_on_a_site
def empty(site: Site, shape: Any, dtype: Any = None) -> Array:
    return zeros(site, shape, dtype)


@standard
def full_like(x: Array, /, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    (shape, have), site, fill = type_of(x), _site(x, device), as_operand(fill_value)
    name = have if dtype is None else named(site, dtype)
    if type(fill) in SCALARS:
        return moved(filled(x, shape, name, fill), site)
    return moved(operands.copy(shapes.broadcast_to(cast(fill, name), shape)), site)


@standard
def zeros_like(x: Array, /, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(x, 0, dtype, device=device)


@standard
def ones_like(x: Array, /, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(x, 1, dtype, device=device)


@standard
def empty_like(x: Array, /, dtype: Any = None, *, device: Any = None) -> Array:
    return full_like(x, 0, dtype, device=device)


@_on_a_site
def arange(site: Site, start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = bounds = [_number(bound) for bound in (start, stop, step)]
    if step == 0:
        raise ArgumentError("arange needs a step other than 0")
    whole = all(type(bound) is not float for bound in bounds)
    name = _dtype(site, dtype, INT_KIND if whole else FLOAT_KIND)
    if not whole or max(map(abs, bounds)) >= 2**30:
        return from_python(
            site, _steps(start, stop, step, whole and name in INTEGER and name), name
        )
    steps = shapes.arange(site, len(range(*bounds)), "int32")
    return cast(
        steps if (start, step) == (0, 1) else each.add(each.multiply(steps, step), start), name
    )


def _steps(start: Any, stop: Any, step: Any, exact: Any) -> Host:
    """The values of an `arange`: in float64, unless they must be `exact` in an integer dtype."""
    if not exact:
        return start + np.arange(max(0, math.ceil((stop - start) / step))) * float(step)
    values = range(start, stop, step)
    np.array([*values[:1], *values[-1:]], exact)  # which raises if the dtype cannot hold them
    # Modulo 2**64, in which a step may be larger than the dtype holds.
    first, apart = (np.uint64(n % 2**64) for n in (start, step))
    return (first + np.arange(len(values), dtype=np.uint64) * apart).astype(exact)


def _number(x: Any) -> Any:
    x = as_operand(x)
    kind = kind_of_number(x) if type(x) in SCALARS else kind_of(type_of(x).dtype)
    return float(x) if kind == FLOAT_KIND else operator.index(x)


@_on_a_site
def linspace(
    site: Site, start: Any, stop: Any, /, num: int, *, dtype: Any = None, endpoint: bool = True
) -> Array:
    ends = [as_operand(end) for end in (start, stop)]
    if all(type(end) in SCALARS for end in ends):
        name = _dtype(site, dtype, max(FLOAT_KIND, *map(kind_of_number, ends)))
        if Late not in map(type, ends):
            return from_python(site, np.linspace(ends[0], ends[1], num, endpoint=endpoint), name)
        ends[0] = from_python(site, ends[0], name)
    first, last = operands.together(ends, kind=FLOAT_KIND)
    shares = from_python(site, np.linspace(0, 1, num, endpoint=endpoint), type_of(first).dtype)
    shares = expand_dims(shares, tuple(range(1, 1 + max(first.ndim, last.ndim))))
    y = each.add(first, each.multiply(shares, each.subtract(last, first)))
    if endpoint and num > 1:  # rounding may have missed the end
        y = concat([span(y, 0, num - 1), broadcast_to(last, (1, *y.shape[1:]))])
    return y if dtype is None else cast(y, named(site, dtype))


@_on_a_site
def eye(
    site: Site, n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None
) -> Array:
    rows, columns = shape_of((n_rows, n_rows if n_cols is None else n_cols))
    down, across = (shapes.arange(site, n, "int32") for n in (rows, columns))
    offset = max(-rows, min(operator.index(k), columns))
    return cast(
        elementwise.equal(each.add(expand_dims(down, 1), offset), across), _dtype(site, dtype)
    )


@_on_a_site
def fftfreq(site: Site, n: int, /, d: float = 1.0, *, dtype: Any = None) -> Array:
    return from_python(site, np.fft.fftfreq(n, float(d)), _dtype(site, dtype))


@_on_a_site
def rfftfreq(site: Site, n: int, /, d: float = 1.0, *, dtype: Any = None) -> Array:
    return from_python(site, np.fft.rfftfreq(n, float(d)), _dtype(site, dtype))


def _beside(create: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, *args, device=None, **options: create(_site(x, device), *args, **options)


FROM_ARRAYS.update({f.__name__: _beside(f) for f in (arange, asarray, full, linspace)})
FROM_ARRAYS["full_like"] = lambda x, *args, **options: full_like(*args, **options)

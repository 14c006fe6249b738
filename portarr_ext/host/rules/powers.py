"""Powers on the host: whole ones as products, and a check for negative ones of integers."""

from typing import Any, NoReturn

from portarr.plugin import Array, Rows, Value
from portarr.primitives.elementwise import POWERS, negative_power
from portarr_ext.host.rules.library import pause_if_any
from portarr_ext.host.target import HOST
from portarr_ext.lowering.lower import Lowering
from portarr_ext.lowering.rules import basic
from portarr_ext.lowering.views import View

_MULTIPLIED = range(-32, 33)
"""The whole powers that are products in float64, whose spare digits absorb the roundings."""


def _raise(like: Array) -> NoReturn:
    raise negative_power()


def _check(lowering: Lowering, powers: View) -> None:
    negative = lowering.each("less", lowering.stored(powers), 0, gives="bool")
    found = lowering.reduce("max", negative, range(len(negative.axes)))
    pause_if_any(lowering, found, "pow", _raise, ())


def _multiplied(lowering: Lowering, x: View, power: int) -> View:
    if power < 0:
        return lowering.each("divide", 1, _multiplied(lowering, x, -power))
    if power == 1:
        return x
    root = _multiplied(lowering, x, power // 2)
    square = lowering.each("multiply", root, root)
    return lowering.each("multiply", square, x) if power % 2 else square


@HOST.rules.add("pow")
def _pow(lowering: Lowering, a: Any, b: Any) -> View:
    if type(b) is View:
        if b.dtype.startswith("int"):
            _check(lowering, b)
    elif b and b in _MULTIPLIED and b not in POWERS and "float" in a.dtype != "float64":
        return lowering.astype(
            _multiplied(lowering, lowering.astype(a, "float64"), int(b)), a.dtype
        )
    return basic.power(lowering, a, b)


def _has_no_check(rows: Rows, *_: object) -> bool:
    """A table's kernel is one region, which cannot fail."""
    powers = (node.args[1] for node in rows.bodies[0].nodes if node.primitive.name == "pow")
    signed = (type(x) is Value and x.type.dtype.startswith("int") for x in powers)
    return not (rows.is_step and any(signed))


HOST.rules.limits["rows"] = _has_no_check

"""The standard's elementwise functions in CUDA C++. See kernels/common.cuh for the helpers."""

from portarr.plugin import FLOATING, wide_dtype
from portarr_ext.cuda.source import C_TYPES

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_OPERATORS |= {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}
_OPERATORS |= {"greater": ">", "greater_equal": ">=", "logical_and": "&&", "logical_or": "||"}
_OPERATORS |= {"logical_xor": "!=", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_FORMS = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()} | {
    "negative": "-{0}",
    "sign": "{0} != {0} ? {0} : ({T})(({0} > 0) - ({0} < 0))",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "remainder": "modulo({0}, {1})",
    "floor_divide": "floor_quotient({0}, {1})",
    "logical_not": "!{0}",
    "where": "{0} ? {1} : {2}",
}
# C leaves signed overflow undefined, and shifts by the width or more.
_ON_INTEGERS = {
    "add": "{U}({0}) + {U}({1})",
    "subtract": "{U}({0}) - {U}({1})",
    "multiply": "{U}({0}) * {U}({1})",
    "negative": "{U}(0) - {U}({0})",
    "abs": "{0} < 0 ? {U}(0) - {U}({0}) : {U}({0})",
    "remainder": "whole_modulo({0}, {1})",
    "floor_divide": "whole_quotient({0}, {1})",
    "pow": "whole_power({0}, {1})",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "{U}({1}) < {bits} ? {U}({0}) << {1} : 0",
    "bitwise_right_shift": "{U}({1}) < {bits} ? {0} >> {1} : {0} < 0 ? -1 : 0",
}
_C_NAMES = {"abs": "fabs", "round": "rint"}


def held(dtype: str) -> str:
    """The C type of a variable of that dtype."""
    return C_TYPES[wide_dtype(dtype)]


def spelt(function: str, dtype: str, operands: list[str]) -> str:
    """An expression for the function of variables, of which the last has that dtype."""
    if dtype == "bool" and function == "bitwise_invert":
        function = "logical_not"
    form = _FORMS.get(function)
    if dtype not in FLOATING and dtype != "bool":
        form = _ON_INTEGERS.get(function, form)
    if form is None:
        name = _C_NAMES.get(function, function) + "f" * (dtype != "float64")
        return f"{name}({', '.join(operands)})"
    bits = "".join(filter(str.isdigit, dtype))
    return form.format(*operands, T=held(dtype), U="u64" if bits == "64" else "unsigned", bits=bits)

"""What NumPy asks a stand-in to do, in `array * x` or `np.exp(x)`."""

import functools
import operator
from typing import Any

import numpy as np

from portarr.dispatch.interpreter import Interpreter, current
from portarr.standard.constants import is_constant, real
from portarr.standard.operands import FUNCTIONS

_OPERATORS = frozenset({
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "pow", "matmul"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
    *(f"bitwise_{name}" for name in ("and", "or", "xor", "left_shift", "right_shift")),
})  # fmt: skip
_KEYWORDS = {"ddof": "correction", "a_min": "min", "a_max": "max"}


@functools.cache
def _names() -> dict[Any, str]:
    found = {}
    for name in sorted(FUNCTIONS, key=len, reverse=True):
        module, _, last = name.rpartition(".")
        if function := getattr(getattr(np, module) if module else np, last, None):
            found[function] = name
    del found[np.linalg.matrix_rank], found[np.linalg.pinv]  # their tolerances differ
    return found | {np.amax: "max", np.amin: "min"}


def from_numpy(x: Any, function: Any, args: Any, options: dict[str, Any]) -> Any:
    """The result of one of NumPy's functions, of which the stand-in `x` is an argument."""
    if function in (np.shape, np.ndim, np.size):
        return function(np.broadcast_to(0, x.shape), *args[1:], **options)
    interpreter: Interpreter = current.get() or x.interpreter
    name, out = _names().get(function), options.get("out")
    if interpreter.lenient and (name is None or out) and is_constant([args, *options.values()]):
        return function(*real(args), **{key: real(value) for key, value in options.items()})
    if out is not None:
        raise interpreter.refusal(
            "out= or `array += x` is an in-place write to a real array, which "
            f"{interpreter.name} cannot follow; make the array with portarr.namespace(x)"
        )
    if name is None or not (interpreter.lenient or name in _OPERATORS):
        owner = getattr(function, "__self__", None)
        ufunc = f"{owner.__name__}." if isinstance(owner, np.ufunc) else ""
        raise interpreter.foreign(f"numpy.{ufunc}{function.__name__}")
    options = {_KEYWORDS.get(key, key): value for key, value in options.items() if key != "out"}
    return operator.attrgetter(name)(x.stand_ins.xp)(*args, **options)

"""A distribution function as an operation, each of whose derivatives is another such operation.

A derivative in the variable starts from the density. The others are found forwards, step by step
beside the formula. A backward pass would keep a thousand arrays, and would turn the overflow of
a branch that was not taken into NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

from portarr.dispatch.arrays import dtype_of
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import FLOATING
from portarr.dispatch.interpreter import Site, Type, site_of
from portarr.dispatch.primitive import bind
from portarr.primitives.elementwise import add, not_equal, stop_gradient, where
from portarr.program.capture import captured_apart
from portarr.program.program import Program, Value
from portarr.special.function import Special
from portarr.standard.rule_namespace import RuleNamespace

Formula = Callable[..., Array]


def _slope(program: Program, position: int, xp: Any, *args: Array) -> Array:
    """The derivative of a real elementwise program in one input. It is NaN where the result is.

    A primitive's pullback multiplies by its derivative, and so serves in this direction too.
    """
    values = dict(zip(program.inputs, args, strict=True))
    slopes = {program.inputs[position]: xp.ones(())}
    for node in program.nodes:
        (result,) = node.results
        operands = [values[x] if type(x) is Value else x for x in node.args]
        values[result] = y = bind(node.primitive, operands)
        moving = {i: slopes[x] for i, x in enumerate(node.args) if type(x) is Value and x in slopes}
        if not moving or result.type.dtype not in FLOATING or node.primitive is stop_gradient:
            continue
        if node.primitive is where:
            slopes[result] = where(operands[0], moving.get(1, 0.0), moving.get(2, 0.0))
        else:
            assert node.primitive.pullbacks is not None
            pullbacks: Any = node.primitive.pullbacks(y, *operands)
            slopes[result] = functools.reduce(add, [pullbacks[i](dx) for i, dx in moving.items()])
    (output,) = program.outputs
    return where(not_equal(values[output], values[output]), values[output], slopes[output])


def distribution_function(name: str, value: Formula, density: Formula, count: int) -> Special:
    """The operation of `value(xp, *args)`, whose derivative in the last of `count` is `density`."""

    @functools.cache
    def program(positions: tuple[int, ...], site: Site, dtype: str) -> Program:
        if not positions or positions == (count - 1,):
            f = density if positions else value
        else:
            f = functools.partial(_slope, program(positions[1:], site, dtype), positions[0])
        types = [Type((), dtype)] * count
        return captured_apart(lambda *xs: [f(RuleNamespace(xs[0], dtype), *xs)], site, types)[0]

    @functools.cache
    def derivative(positions: tuple[int, ...]) -> Special:
        """The derivative in the arguments at these positions, which are in ascending order."""

        def formula(xp: Any, *args: Array) -> Array:
            return program(positions, site_of(args[0]), dtype_of(args[0]))(*args)[0]

        def slope(position: int, xp: Any, y: Array, *args: Array) -> Array:
            return derivative(tuple(sorted([*positions, position])))(*args)

        formula.__name__ = "_".join([name, *[f"slope{position}" for position in positions]])
        operation = Special(formula)
        operation.slopes(*[functools.partial(slope, position) for position in range(count)])
        return operation

    return derivative(())

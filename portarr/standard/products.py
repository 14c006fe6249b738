"""The standard's products, all of which are portarr's `matmul`."""

import math
from typing import Any

import numpy as np

from portarr.dispatch.backend import LONG_PRODUCT, Array
from portarr.dispatch.interpreter import type_of
from portarr.errors import ArgumentError
from portarr.ops import products
from portarr.primitives import shapes
from portarr.primitives.elementwise import conjugate, multiply
from portarr.standard import statistics
from portarr.standard.manipulation import expand_dims, moveaxis, squeeze
from portarr.standard.operands import axes_of, standard, together


@standard
def matmul(x1: Array, x2: Array, /) -> Array:
    return products.matmul(*together([x1, x2]))


@standard
def tensordot(x1: Array, x2: Array, /, axes: Any = 2) -> Array:
    a, b = together([x1, x2])
    pair: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = axes_of(pair[0], a.ndim), axes_of(pair[1], b.ndim)
    summed = [a.shape[i] for i in of_a]
    if summed != [b.shape[i] for i in of_b]:
        raise ArgumentError(f"tensordot cannot contract {a.shape} and {b.shape} over {axes}")
    rest_a = [i for i in range(a.ndim) if i not in of_a]
    rest_b = [i for i in range(b.ndim) if i not in of_b]
    rows, columns = [a.shape[i] for i in rest_a], [b.shape[i] for i in rest_b]
    left, right = shapes.permute_dims(a, (*rest_a, *of_a)), shapes.permute_dims(b, (*of_b, *rest_b))
    product = products.matmul(
        shapes.reshape(left, (math.prod(rows), math.prod(summed))),
        shapes.reshape(right, (math.prod(summed), math.prod(columns))),
    )
    return shapes.reshape(product, (*rows, *columns))


@standard
def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    a, b = (moveaxis(x, axis, -1) for x in together([x1, x2]))
    if a.shape[-1] == b.shape[-1] > LONG_PRODUCT and type_of(a).dtype in ("float32", "complex64"):
        return statistics.sum(multiply(conjugate(a), b), axis=-1)
    return squeeze(products.matmul(expand_dims(conjugate(a), -2), expand_dims(b, -1)), (-2, -1))

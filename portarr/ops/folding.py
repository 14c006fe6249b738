"""Products in which many matrices meet the same one, as products of fewer and larger matrices."""

import math
from collections.abc import Callable, Sequence

from portarr.dispatch.arrays import namespace
from portarr.dispatch.backend import Array
from portarr.ops.operands import reshaped


def _permuted(x: Array, order: Sequence[int]) -> Array:
    return x if [*order] == sorted(order) else namespace(x).permute_dims(x, tuple(order))


def with_fewest_matrices(product: Callable[..., Array], a: Array, b: Array, *terms: Array) -> Array:
    """`product(a, b, *terms)`, which multiplies stacks of matrices and adds terms that broadcast.

    A batch axis that only `a` has joins its rows, and one that only `b` has joins its columns.
    """
    rank = max(a.ndim, b.ndim)
    of_a, of_b = ((1,) * (rank - x.ndim) + tuple(x.shape) for x in (a, b))
    batch, down, across = range(rank - 2), rank - 2, rank - 1
    rows = [i for i in batch if of_b[i] == 1 != of_a[i]]
    columns = [i for i in batch if of_a[i] == 1 != of_b[i]]
    if not rows and not columns:
        return product(a, b, *terms)
    both = [[i] for i in batch if of_a[i] == of_b[i] != 1]
    shape = [of_b[i] if i in (*columns, across) else of_a[i] for i in range(rank)]

    def order_of(*groups: list[int]) -> list[int]:
        listed = [i for group in (*both, *groups) for i in group]
        return [*(i for i in batch if i not in listed), *listed]

    def matrices(x: Array, sizes: Sequence[int], *groups: list[int]) -> Array:
        merged = [math.prod([sizes[i] for i in group]) for group in (*both, *groups)]
        return reshaped(_permuted(reshaped(x, sizes), order_of(*groups)), merged)

    rows, columns = [*rows, down], [*columns, across]
    if columns[0] == 0 and shape[across] == 1:  # transposed, each vector's result is contiguous
        groups = columns, rows
        factors = matrices(b, of_b, columns, [down]), matrices(a, of_a, [across], rows)
    else:
        groups = rows, columns
        factors = matrices(a, of_a, rows, [across]), matrices(b, of_b, [down], columns)
    added = [matrices(namespace(x).broadcast_to(x, tuple(shape)), shape, *groups) for x in terms]
    order = order_of(*groups)
    y = reshaped(product(*factors, *added), [shape[i] for i in order])
    return _permuted(y, [order.index(i) for i in range(rank)])

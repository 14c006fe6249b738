"""The standard's `linalg`, as functions that find the namespace from their arguments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from portarr.dispatch.arrays import common_backend
from portarr.dispatch.namespace import namespace_of
from portarr.standard import linalg

F = TypeVar("F", bound=Callable[..., Any])


def _dispatching(standard: F) -> F:
    name = standard.__name__

    @functools.wraps(standard)
    def function(*args: Any, **options: Any) -> Any:
        xp = namespace_of(common_backend(name, [*args, *options.values()]))
        return getattr(xp.linalg, name)(*args, **options)

    function.__module__ = __name__
    function.__doc__ = f"The standard's `linalg.{name}`, from the namespace of its arguments."
    return cast(F, function)


cross = _dispatching(linalg.cross)
det = _dispatching(linalg.det)
diagonal = _dispatching(linalg.diagonal)
eig = _dispatching(linalg.eig)
eigh = _dispatching(linalg.eigh)
eigvals = _dispatching(linalg.eigvals)
eigvalsh = _dispatching(linalg.eigvalsh)
inv = _dispatching(linalg.inv)
matmul = _dispatching(linalg.matmul)
matrix_norm = _dispatching(linalg.matrix_norm)
matrix_power = _dispatching(linalg.matrix_power)
matrix_rank = _dispatching(linalg.matrix_rank)
matrix_transpose = _dispatching(linalg.matrix_transpose)
outer = _dispatching(linalg.outer)
pinv = _dispatching(linalg.pinv)
qr = _dispatching(linalg.qr)
slogdet = _dispatching(linalg.slogdet)
solve = _dispatching(linalg.solve)
svd = _dispatching(linalg.svd)
svdvals = _dispatching(linalg.svdvals)
tensordot = _dispatching(linalg.tensordot)
trace = _dispatching(linalg.trace)
vecdot = _dispatching(linalg.vecdot)
vector_norm = _dispatching(linalg.vector_norm)

"""The `xp` that a rule or a fused function is given, whether it is traced or not."""

import functools
from collections.abc import Callable
from typing import Any

from portarr.dispatch.arrays import dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import INEXACT, spell
from portarr.dispatch.registry import find_backend
from portarr.errors import ArgumentTypeError
from portarr.standard.elementwise import ELEMENTWISE, clip
from portarr.standard.operands import FUNCTIONS, as_operand, filled, shape_of


class RuleNamespace:
    """`portarr.namespace(like)`, with the standard's elementwise functions, which take numbers.

    New arrays are made beside `like`, and in `dtype` unless another is named.
    """

    clip = staticmethod(clip)

    def __init__(
        self,
        like: Array,
        dtype: str,
        tree_sum: Callable[[Any], Any] | None = None,
        stored_dtype: str | None = None,
    ) -> None:
        self._like, self._dtype = like, dtype
        self.stored_dtype = stored_dtype or dtype
        """The dtype in which a rule's parameter is stored. The rule sees the parameter widened."""
        if tree_sum is not None:
            self.tree_sum = tree_sum

    def __getattr__(self, name: str) -> Any:
        if name in ELEMENTWISE:
            return functools.partial(self._elementwise, name)
        return getattr(namespace(self._like), name)

    def _elementwise(self, name: str, *args: Any, **options: Any) -> Any:
        if len(args) != ELEMENTWISE[name] or options:
            raise ArgumentTypeError(
                f"xp.{name} takes exactly {ELEMENTWISE[name]} positional argument(s) and no "
                "keywords, as in the array API"
            )
        dtypes = [dtype_of(x) for x in args if find_backend(x)] if len(args) > 1 else ()
        if dtypes and INEXACT.isdisjoint(dtypes):
            args = tuple(self.full((), x) if isinstance(x, float) else x for x in args)
        return FUNCTIONS[name](*args)

    def full(self, shape: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Array:
        name = self._dtype if dtype is None else spell(dtype)
        return filled(self._like, shape_of(shape), name, as_operand(fill_value))

    def zeros(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
        return self.full(shape, 0, dtype=dtype)

    def ones(self, shape: Any, *, dtype: Any = None, device: Any = None) -> Array:
        return self.full(shape, 1, dtype=dtype)

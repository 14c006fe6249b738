"""Gradients by `mx.value_and_grad`."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx
import numpy as np

from portarr.dispatch.autodiff import Differentiable, Differentiated, Rule
from portarr.dispatch.escapes import is_differentiating, note_escape, noting
from portarr.errors import is_portarr
from portarr.grad import Autodiff, register_autodiff
from portarr.plugin import Array
from portarr_ext.mlx import backend, linalg, namespace
from portarr_ext.mlx.evaluation import evaluate
from portarr_ext.mlx.private import buffer_slot
from portarr_ext.patches import Patch

_READING = ("__bool__", "__int__", "__repr__", "item", "tolist")


def _for_numpy(x: Array, dtype: Any = None, copy: bool | None = None) -> Any:
    if not is_portarr(sys._getframe(1)):  # portarr's own reads are checks, or are noted apart
        note_escape(x, "a function or a number of NumPy's or SciPy's")
    evaluate([x])  # which raises properly where it is not allowed
    return np.array(buffer_slot().view(x), dtype, copy=copy)


def _evaluated_first(method: Callable[..., Any]) -> Callable[..., Any]:
    """A method that reads an array's values, made to cut no gradient's graph."""

    def read(x: Array, *args: Any) -> Any:
        with contextlib.suppress(ValueError):  # it is being traced, and the method will say so
            evaluate([x])
        return method(x, *args)

    return read


class _Watch(Patch):
    def __init__(self) -> None:
        as_float = noting("float(x), as in math.exp(x),")
        super().__init__(
            mx.array,
            {
                **dict.fromkeys(_READING, _evaluated_first),
                "__float__": lambda method: as_float(_evaluated_first(method)),
                "__dlpack__": noting("DLPack"),
                "__array__": lambda absent: _for_numpy,
            },
        )

    def install(self, installed: bool) -> None:
        if not installed:  # so that another thread always finds one of the two ways
            buffer_slot().hide(False)
        super().install(installed)
        buffer_slot().hide(installed)


_watch = functools.cache(_Watch)


class MlxAutodiff(Autodiff):
    _always = frozenset({*namespace.OVERRULED, *linalg.PRIMITIVES})

    @property
    def overruled(self) -> Collection[str]:  # type: ignore[override]
        """A shapeless `mx.compile` refuses any rule, so common functions have none until needed."""
        return self._always if is_differentiating(backend) else self._always - namespace.AT_EDGES

    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        (loss, others), grads = mx.value_and_grad(f)(arrays)
        return loss, others, grads

    def with_rule(self, f: Callable[..., list[Array]], rule: Rule, arrays: list[Array]) -> Any:
        wanted = [i for i, x in enumerate(arrays) if mx.issubdtype(x.dtype, mx.inexact)]
        ruled = mx.custom_function(lambda inputs: f(*inputs))

        @ruled.vjp
        def pull(inputs: list[Array], dys: list[Array], ys: list[Array]) -> list[Array]:
            found = dict(zip(wanted, rule(dys, ys, inputs, wanted), strict=True))
            return [found[i] if i in found else mx.zeros_like(x) for i, x in enumerate(inputs)]

        return ruled(arrays)

    def noting_escapes(self) -> Patch:
        return _watch()

    def stop_gradient(self, x: Array) -> Array:
        return mx.stop_gradient(x)


register_autodiff("mlx", MlxAutodiff())

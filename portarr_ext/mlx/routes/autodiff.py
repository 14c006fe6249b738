"""Gradients by `mx.value_and_grad`."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr.dispatch.autodiff import Differentiable, Differentiated, Rule
from portarr.dispatch.escapes import note_escape, noting
from portarr.errors import is_portarr
from portarr.grad import Autodiff, register_autodiff
from portarr.plugin import Array
from portarr_ext.mlx import linalg, namespace
from portarr_ext.mlx.private import BufferHook
from portarr_ext.patches import Patch


def _note_buffer(x: Array) -> None:
    # The caller of NumPy, behind the hook. portarr's own reads are checks, or are noted apart.
    if not is_portarr(sys._getframe(2)):
        note_escape(x, "a function or a number of NumPy's or SciPy's")


class _Watch(Patch):
    def __init__(self) -> None:
        super().__init__(
            mx.array,
            {"__float__": noting("float(x), as in math.exp(x),"), "__dlpack__": noting("DLPack")},
        )
        self._buffers = BufferHook(_note_buffer)

    def install(self, installed: bool) -> None:
        super().install(installed)
        self._buffers.install(installed)


_watch = functools.cache(_Watch)


class MlxAutodiff(Autodiff):
    overruled = frozenset({*namespace.OVERRULED, *linalg.PRIMITIVES})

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

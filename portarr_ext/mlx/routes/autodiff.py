"""Gradients by `mx.value_and_grad`."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from portarr.dispatch.autodiff import Differentiable, Differentiated, Rule
from portarr.grad import Autodiff, register_autodiff
from portarr.plugin import Array
from portarr_ext.mlx import linalg, namespace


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

    def stop_gradient(self, x: Array) -> Array:
        return mx.stop_gradient(x)


register_autodiff("mlx", MlxAutodiff())

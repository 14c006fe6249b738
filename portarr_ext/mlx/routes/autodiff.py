"""Gradients by `mx.value_and_grad`."""

import mlx.core as mx

from portarr.grad import Autodiff, register_autodiff
from portarr.grad.autodiff import Differentiable, Differentiated
from portarr.plugin import Array


class MlxAutodiff(Autodiff):
    def value_and_grad(self, f: Differentiable, arrays: list[Array]) -> Differentiated:
        (loss, others), grads = mx.value_and_grad(f)(arrays)
        return loss, others, grads

    def stop_gradient(self, x: Array) -> Array:
        return mx.stop_gradient(x)


register_autodiff("mlx", MlxAutodiff())

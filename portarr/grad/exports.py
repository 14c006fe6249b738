"""The top-level names of gradients."""

from portarr.grad.gradients import grads_of, stop_gradient, value_and_grad

__all__ = ["grads_of", "stop_gradient", "value_and_grad"]

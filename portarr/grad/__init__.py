"""Gradients on every backend. A library with autodiff of its own plugs it in here."""

from portarr.grad.autodiff import Autodiff, Differentiable, Differentiated, register_autodiff

__all__ = ["Autodiff", "Differentiable", "Differentiated", "register_autodiff"]

"""Gradients on every backend. A library with autodiff of its own plugs it in here."""

from portarr.dispatch.autodiff import Autodiff, register_autodiff

__all__ = ["Autodiff", "register_autodiff"]

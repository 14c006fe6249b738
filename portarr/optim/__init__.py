"""Optimisers: each rule written once, and fused on every backend."""

from portarr.optim.stepper import Stepper, register_stepper

__all__ = ["Stepper", "register_stepper"]

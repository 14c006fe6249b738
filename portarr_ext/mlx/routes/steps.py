"""Optimiser steps on MLX's arrays."""

import contextlib

import mlx.core as mx

from portarr.plugin import Array, Stepper, register_stepper


class MlxStepper(Stepper):
    def settle(self, arrays: list[Array]) -> list[Array]:
        # Unevaluated, each step would keep all earlier ones alive.
        with contextlib.suppress(ValueError):  # inside the user's own mx.compile
            mx.eval(arrays)
        return arrays


register_stepper("mlx", MlxStepper())

"""Optimiser steps on MLX's arrays."""

import contextlib

from portarr.plugin import Array, Stepper, register_stepper
from portarr_ext.mlx.evaluation import evaluate


class MlxStepper(Stepper):
    def settle(self, arrays: list[Array]) -> list[Array]:
        # Unevaluated, each step would keep all earlier ones alive.
        with contextlib.suppress(ValueError):  # inside the user's own mx.compile
            evaluate(arrays)
        return arrays


register_stepper("mlx", MlxStepper())

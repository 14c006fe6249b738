"""The MLX extension."""

import mlx.core as mx

from portarr_ext.floors import checked

backend = checked(mx, "portarr_ext.mlx.arrays:MlxBackend", mx.array)

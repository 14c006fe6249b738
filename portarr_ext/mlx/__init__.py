"""The MLX extension."""

from portarr_ext.mlx.arrays import MlxBackend

backend = MlxBackend()

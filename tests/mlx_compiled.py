"""A pytest plugin: MLX compiles every program and fused graph, as on Metal, however small."""

from portarr_ext.mlx.routes import fusion, programs

fusion._WORTH_COMPILING = programs._LEAST_CALLS = 0

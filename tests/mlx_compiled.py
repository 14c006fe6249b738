"""A pytest plugin: MLX compiles every program and fused graph, as on Metal, however small."""

from portarr_ext.mlx.routes import fusion, programs


def pytest_configure():
    fusion._WORTH_COMPILING = programs._LEAST_CALLS = 0

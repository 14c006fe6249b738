"""A pytest plugin: MLX compiles every program, as on Metal, however small."""

from portarr_ext.mlx.routes import programs


def pytest_configure():
    programs._LEAST_CALLS = 0

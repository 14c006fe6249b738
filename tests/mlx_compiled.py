"""A pytest plugin: MLX compiles every program, as on Metal."""

from portarr_ext.mlx.routes import programs


def pytest_configure():
    programs.on_gpu = lambda: True

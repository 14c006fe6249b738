"""The CuPy extension."""

from portarr_ext.cupy.arrays import CupyBackend

backend = CupyBackend()

"""The CuPy extension."""

import cupy

from portarr_ext.floors import checked

backend = checked(cupy, "portarr_ext.cupy.arrays:CupyBackend", cupy.ndarray)

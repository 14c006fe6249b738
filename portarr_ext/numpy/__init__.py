"""The NumPy extension."""

from portarr_ext.numpy.arrays import NumpyBackend

backend = NumpyBackend()

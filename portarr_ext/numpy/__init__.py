"""The NumPy extension."""

import portarr_ext.host.llvm.jit  # noqa: F401  (a fork that has begun would miss its hooks)
from portarr_ext.numpy.arrays import NumpyBackend

backend = NumpyBackend()

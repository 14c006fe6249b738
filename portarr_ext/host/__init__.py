"""numba kernels for any array in host memory. Importing this package does not import numba."""

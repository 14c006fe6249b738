"""CUDA kernels for CuPy arrays and torch CUDA tensors. Importing this package imports neither."""

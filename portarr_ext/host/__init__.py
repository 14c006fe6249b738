"""Generated kernels for any array in host memory. llvmlite is imported for the first one."""

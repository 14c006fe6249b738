"""The bodies of fused kernels, in LLVM's own terms. Only generated source imports this package.

numba compiles, caches and calls them. Written so, they have half precision and explicit vectors,
and compile several times quicker than the same loops in Python.
"""

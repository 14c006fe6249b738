"""Linear algebra on any backend: the standard's functions, and more. Leading axes are batches."""

from portarr.linalg.exponential import expm
from portarr.linalg.spectral import eigh_apply
from portarr.linalg.standard import dispatching as _dispatching
from portarr.linalg.systems import cho_solve, cholesky, lstsq, lu, solve_triangular
from portarr.primitives.linalg import LinAlgError
from portarr.standard import linalg as _of_primitives

cross = _dispatching(_of_primitives.cross)
det = _dispatching(_of_primitives.det)
diagonal = _dispatching(_of_primitives.diagonal)
eig = _dispatching(_of_primitives.eig)
eigh = _dispatching(_of_primitives.eigh)
eigvals = _dispatching(_of_primitives.eigvals)
eigvalsh = _dispatching(_of_primitives.eigvalsh)
inv = _dispatching(_of_primitives.inv)
matmul = _dispatching(_of_primitives.matmul)
matrix_norm = _dispatching(_of_primitives.matrix_norm)
matrix_power = _dispatching(_of_primitives.matrix_power)
matrix_rank = _dispatching(_of_primitives.matrix_rank)
matrix_transpose = _dispatching(_of_primitives.matrix_transpose)
outer = _dispatching(_of_primitives.outer)
pinv = _dispatching(_of_primitives.pinv)
qr = _dispatching(_of_primitives.qr)
slogdet = _dispatching(_of_primitives.slogdet)
solve = _dispatching(_of_primitives.solve)
svd = _dispatching(_of_primitives.svd)
svdvals = _dispatching(_of_primitives.svdvals)
tensordot = _dispatching(_of_primitives.tensordot)
trace = _dispatching(_of_primitives.trace)
vecdot = _dispatching(_of_primitives.vecdot)
vector_norm = _dispatching(_of_primitives.vector_norm)

__all__ = [
    "LinAlgError",
    "cho_solve",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigh_apply",
    "eigvals",
    "eigvalsh",
    "expm",
    "inv",
    "lstsq",
    "lu",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

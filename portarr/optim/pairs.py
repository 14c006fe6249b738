"""Complex arrays as real ones, which is how rules see them and how torch steps them."""

from portarr.dispatch.arrays import astype, dtype_of, namespace
from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import COMPLEX, working_dtype


def as_pairs(z: Array, dtype: str) -> Array:
    """`z`, taken as of the complex `dtype`, with real and imaginary parts alternating."""
    xp, z = namespace(z), astype(z, dtype)
    z = xp.reshape(z, tuple(z.shape) or (1,))
    return xp.reshape(xp.stack([xp.real(z), xp.imag(z)], axis=-1), (*z.shape[:-1], 2 * z.shape[-1]))


def from_pairs(pairs: Array, like: Array) -> Array:
    """The inverse of `as_pairs`."""
    real, imag = (astype(pairs[..., start::2], dtype_of(like)) for start in (0, 1))
    return namespace(pairs).reshape(real + imag * 1j, tuple(like.shape))


def as_working(x: Array) -> Array:
    """A parameter as its rule sees it."""
    dtype = dtype_of(x)
    return as_pairs(x, dtype) if dtype in COMPLEX else astype(x, working_dtype(dtype))

"""Factorisations and Fourier transforms on Dask, by NumPy on whole matrices or whole lines."""

import contextlib
from collections.abc import Callable
from typing import Any

import array_api_compat.dask.array as compat
import array_api_compat.numpy as host
import dask.array as da
import numpy as np

from portarr.dispatch.namespace import amended
from portarr.plugin import Array


def _of_matrices(name: str, signature: str) -> Callable[..., Any]:
    """NumPy's factorisation `name`, run on each matrix of a Dask array.

    In the signature, `k` is the shorter side, and `u` and `v` count the left and right vectors.
    """

    whole = getattr(host.linalg, name)

    def function(x: Array, /, *others: Array, **options: Any) -> Any:
        if x.ndim == 2 and x.npartitions > 1:
            # Dask has blocked algorithms for some shapes, and they need no matrix whole.
            with contextlib.suppress(AttributeError, ValueError, NotImplementedError):
                return getattr(compat.linalg, name)(x, *others, **options)
        if others and others[0].ndim == 1:
            return function(x, others[0][:, None])[..., 0]
        rows, columns = x.shape[-2:]
        least = min(rows, columns)
        full = options.get("full_matrices", name == "svd") or options.get("mode") == "complete"
        sample = whole(*(np.eye(2, dtype=y.dtype) for y in (x, *others)), **options)
        several = isinstance(sample, tuple)
        result = da.apply_gufunc(
            whole,
            signature,
            *(y.rechunk({-2: -1, -1: -1}) for y in (x, *others)),
            meta=tuple(map(np.asarray, sample)) if several else np.asarray(sample),
            output_sizes={
                "k": least,
                "u": rows if full else least,
                "v": columns if full else least,
            },
            allow_rechunk=True,
            **options,
        )
        return getattr(type(sample), "_make", tuple)(result) if several else result

    return function


_SIGNATURES = {
    **dict.fromkeys(("cholesky", "inv"), "(m,n)->(m,n)"),
    **dict.fromkeys(("eig", "eigh"), "(m,n)->(k),(m,n)"),
    **dict.fromkeys(("eigvals", "eigvalsh", "svdvals"), "(m,n)->(k)"),
    "det": "(m,n)->()",
    "slogdet": "(m,n)->(),()",
    "solve": "(m,n),(m,j)->(m,j)",
    "qr": "(m,n)->(m,u),(u,n)",
    "svd": "(m,n)->(m,u),(k),(v,n)",
}
linalg = amended(
    compat.linalg, {name: _of_matrices(name, spec) for name, spec in _SIGNATURES.items()}
)


def _of_lines(name: str) -> Callable[..., Array]:
    def function(x: Array, /, *args: Any, **options: Any) -> Array:
        axes = options.get("axes") if name.endswith("n") else [options.get("axis", -1)]
        whole = range(x.ndim) if axes is None or args else axes
        return getattr(compat.fft, name)(x.rechunk(dict.fromkeys(whole, -1)), *args, **options)

    return function


_TRANSFORMS = "fft ifft fftn ifftn rfft irfft rfftn irfftn hfft ihfft"
fft = amended(compat.fft, {name: _of_lines(name) for name in _TRANSFORMS.split()})

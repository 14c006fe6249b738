"""The array API standard on NumPy: array-api-compat's, with portarr's meaning where it differs."""

from typing import Any

import array_api_compat.numpy as compat
import numpy as np

from portarr.dispatch.namespace import amended
from portarr_ext.standard import knowing_bfloat16


def expm1(x: Any, /, *args: Any, **options: Any) -> Any:
    y = np.expm1(x, *args, **options)
    if args or options or type(y) not in (np.ndarray, np.complex64, np.complex128):
        return y
    # NumPy's is NaN for most complex infinities, at which its `exp` is right.
    return np.where(np.isfinite(x), y, np.exp(x) - 1)[()] if y.dtype.kind == "c" else y


# array-api-compat's `sign` divides a complex 0 by itself.
xp = amended(compat, knowing_bfloat16(compat) | {"sign": np.sign, "expm1": expm1})

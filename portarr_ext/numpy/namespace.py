"""The array API standard on NumPy: array-api-compat's, with portarr's meaning where it differs."""

import array_api_compat.numpy as compat
import numpy as np

from portarr.dispatch.namespace import amended
from portarr_ext.standard import knowing_bfloat16

# array-api-compat's `sign` divides a complex 0 by itself.
xp = amended(compat, knowing_bfloat16(compat) | {"sign": np.sign})

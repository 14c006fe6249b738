"""NumPy has no convolution of its own; it takes the host kernel."""

from typing import Any

import numpy as np

import portarr as pa
from portarr_ext.host import conv
from portarr_ext.host.views import views


def _empty(*args: Any) -> str | None:
    for x in args:
        if isinstance(x, np.ndarray) and not x.size:
            return "an array is empty"
    return None


views.route(pa.conv, conv.conv, _empty)
views.route(pa.conv_grad, conv.conv_grad, _empty)

"""The primitives that the host lowers to kernels of its own, and not to regions alone."""

from portarr_ext.host.rules import attention, flow, library, linalg, lines, pools, powers  # noqa: F401
from portarr_ext.host.target import HOST as HOST

"""How primitives are lowered on any target."""

from portarr_ext.lowering.rules import basic, conv, fed, pad, products, rows, scan  # noqa: F401
from portarr_ext.lowering.table import SHARED as SHARED

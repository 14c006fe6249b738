"""The complete elliptic integral of the first kind, by Gauss's arithmetic-geometric mean."""

import math

from portarr.dispatch.backend import A, Array
from portarr.dispatch.protocol import Namespace
from portarr.primitives.elementwise import subtract
from portarr.special.function import Real, formula, public
from portarr.special.pieces import by_dtype


@formula
def ellipkm1(xp: Namespace[Array], p: Real) -> Real:
    """`ellipk(1 - p)`, which keeps its digits for a small `p`.

    >>> round(ellipkm1(1e-30), 4)
    35.9251
    """
    root = xp.sqrt(p)
    arithmetic, geometric = (1 + root) / 2, xp.sqrt(root)
    for _ in range(by_dtype(p, 8, 12)):  # enough for the least and the greatest `p`
        arithmetic, geometric = (arithmetic + geometric) / 2, xp.sqrt(arithmetic * geometric)
    return xp.where(p == 0, math.inf, math.pi / (arithmetic + geometric))


@public
def ellipk(m: A) -> A:
    """The complete elliptic integral of the first kind, with the parameter `m`.

    >>> ellipk([0, 0.5, 1]).round(4)
    array([1.5708, 1.8541,    inf])
    """
    return ellipkm1(subtract(1.0, m))

"""Special functions, with SciPy's names, arguments and values at poles and ends."""

from portarr.special.gammas import digamma, gamma, gammaln, polygamma, psi

__all__ = [
    "digamma",
    "gamma",
    "gammaln",
    "polygamma",
    "psi",
]

"""Special functions, with SciPy's names, arguments and values at poles and ends."""

from portarr.special.bessel import i0, i0e, i1, i1e
from portarr.special.betas import beta, betaln
from portarr.special.gammas import digamma, gamma, gammaln, polygamma, psi
from portarr.special.logarithms import entr, expit, log_expit, logit, rel_entr, xlog1py, xlogy
from portarr.special.normal import erf, erfc, erfcinv, erfcx, erfinv, log_ndtr, ndtr, ndtri

__all__ = [
    "beta",
    "betaln",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "gamma",
    "gammaln",
    "i0",
    "i0e",
    "i1",
    "i1e",
    "log_expit",
    "log_ndtr",
    "logit",
    "ndtr",
    "ndtri",
    "polygamma",
    "psi",
    "rel_entr",
    "xlog1py",
    "xlogy",
]

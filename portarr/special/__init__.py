"""Special functions, with SciPy's names, arguments and values at poles and ends."""

from portarr.special.bessel import i0, i0e, i1, i1e
from portarr.special.betas import beta, betaln
from portarr.special.distributions import (
    betainc,
    chdtr,
    chdtrc,
    fdtr,
    fdtrc,
    gammainc,
    gammaincc,
    stdtr,
)
from portarr.special.gammas import digamma, gamma, gammaln, polygamma, psi
from portarr.special.logarithms import entr, expit, log_expit, logit, rel_entr, xlog1py, xlogy
from portarr.special.normal import erf, erfc, erfcinv, erfcx, erfinv, log_ndtr, ndtr, ndtri

__all__ = [
    "beta",
    "betainc",
    "betaln",
    "chdtr",
    "chdtrc",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "fdtr",
    "fdtrc",
    "gamma",
    "gammainc",
    "gammaincc",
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
    "stdtr",
    "xlog1py",
    "xlogy",
]

"""Works out the coefficients of `portarr.special`: `python tools/fit_special.py`, in a minute.

Each is a ratio of polynomials, fitted to mpmath's values by least squares. The weights are adjusted
until the largest error is nearly the least possible (Sanathanan and Koerner's way, with Lawson's).
"""

from collections.abc import Callable
from decimal import Decimal, getcontext
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

TARGET = Path(__file__).parents[1] / "portarr" / "special" / "coefficients.py"
POINTS, ROUNDS = 160, 10
mp.mp.dps, getcontext().prec = 70, 150


class Fit(NamedTuple):
    """A function to approximate from `low` to `high`."""

    meaning: str
    f: Callable[[Any], Any]
    low: float
    high: float
    float32: tuple[int, int]
    """The degrees of the numerator and the denominator."""
    float64: tuple[int, int]
    scale: float = 1e9
    """The distance from `low` beyond which the points thin out."""
    beside: Callable[[Any], Any] = lambda x: 0
    """What is added to the ratio in use. Errors are relative to the sum."""
    high_in_float32: float | None = None
    """Where its range ends sooner."""


def stirling_remainder(x: Any) -> Any:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def erfcx(x: Any) -> Any:
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 30 else mp.erfc(x) * mp.exp(x * x)


def erfinv_over_argument(w: Any) -> Any:
    """erfinv(u) / u, where 1 - u * u is exp(-w)."""
    u = mp.sqrt(-mp.expm1(-w))
    log_tail = -w - mp.log(1 + u)
    return mp.findroot(lambda z: mp.log(mp.erfc(z)) - log_tail, mp.sqrt(w)) / u


def scaled_bessel(order: int, x: Any) -> Any:
    return mp.besseli(order, x) * mp.exp(-x)


DIGAMMA_ZERO = mp.findroot(mp.digamma, 1.46)
FITS = {
    "SINE": Fit(
        "(sin(pi r) / (pi r) - 1) / x, for x = r * r",
        lambda x: (mp.sincpi(mp.sqrt(x)) - 1) / x,
        *(0, 0.25, (3, 0), (7, 0)),
        beside=lambda x: 1 / x,
    ),
    "COTANGENT": Fit(
        "pi r cot(pi r) / (1 - 4 x), for x = r * r",
        lambda x: mp.cospi(mp.sqrt(x)) / mp.sincpi(mp.sqrt(x)) / (1 - 4 * x),
        *(0, 0.25, (2, 2), (4, 4)),
    ),
    "LOG_GAMMA": Fit(
        "(x - 1) (x - 2) / gammaln(x) - 1 - x / 2",
        lambda x: (x - 1) * (x - 2) / mp.loggamma(x) - 1 - x / 2,
        *(0.5, 8, (5, 5), (11, 10), 2),
        beside=lambda x: 1 + x / 2,
    ),
    "STIRLING": Fit(
        "the remainder of Stirling's formula at 1 / x, over x",
        lambda x: stirling_remainder(1 / x) / x,
        *(0, 1, (2, 3), (7, 8), 0.5),
        beside=lambda x: 0.25 / x,
    ),
    "STIRLING_FAR": Fit(
        "the remainder of Stirling's formula at 1 / r, over r, for x = r * r",
        lambda x: stirling_remainder(1 / mp.sqrt(x)) / mp.sqrt(x),
        *(0, 1 / 64, (1, 0), (4, 0)),
        beside=lambda x: 8 / mp.sqrt(x),
    ),
    "DIGAMMA": Fit(
        "x digamma(x) / (x - its positive zero) - 1",
        lambda x: x * mp.digamma(x) / (x - DIGAMMA_ZERO) - 1,
        *(0, 8, (5, 4), (9, 9), 3),
        beside=lambda x: 1,
    ),
    "DIGAMMA_FAR": Fit(
        "(-log(r) - r / 2 - digamma(1 / r)) / x, for x = r * r",
        lambda x: (-mp.log(x) / 2 - mp.sqrt(x) / 2 - mp.digamma(1 / mp.sqrt(x))) / x,
        *(0, 1 / 64, (1, 0), (5, 0)),
        beside=lambda x: 1 / x,
    ),
    "ERF": Fit(
        "erf(r) / r - 1, for x = r * r",
        lambda x: mp.erf(mp.sqrt(x)) / mp.sqrt(x) - 1,
        *(0, 1, (6, 0), (11, 0)),
        beside=lambda x: 1,
    ),
    "ERF_FAR": Fit(
        "log(erfc(1 + x)) + (1 + x) ** 2",
        lambda x: mp.log(erfcx(1 + x)),
        *(0, 5, (5, 0), (6, 6), 2),
        beside=lambda x: -0.5 / mp.erfc(1 + x),
    ),
    "ERFCX": Fit(
        "((x + 1/2) erfcx(x) - 1/2) / x",
        lambda x: ((x + 0.5) * erfcx(x) - 0.5) / x,
        *(0, 2.0**60, (4, 5), (10, 11), 3),
        beside=lambda x: 0.5 / x,
    ),
    "ERFCX_DECAY": Fit(
        "(1 / (sqrt(pi) erfcx(r)) - r) / x, for x = 2 / (2 + r)",
        lambda x: (1 / (mp.sqrt(mp.pi) * erfcx(2 / x - 2)) - (2 / x - 2)) / x,
        *(0, 1, (4, 5), (11, 12)),
    ),
    "ERFINV": Fit(
        "erfinv(u) / u - (x + 2), for x + 2 = sqrt(1 - log(1 - u * u))",
        lambda x: erfinv_over_argument((x + 1) * (x + 3)) - (x + 2),
        *(-1, 25.5, (8, 8), (21, 21), 3),
        beside=lambda x: x + 2,
        high_in_float32=8.3,
    ),
    "I0": Fit(
        "(sqrt(x + 1/4) i0e(x) - 1/2) / x",
        lambda x: (mp.sqrt(x + 0.25) * scaled_bessel(0, x) - 0.5) / x,
        *(0, 2.0**60, (8, 9), (19, 20), 4),
        beside=lambda x: 0.5 / x,
    ),
    "I1": Fit(
        "((x + 1) ** 1.5 i1e(x) / x - 1/2) / x",
        lambda x: ((x + 1) ** 1.5 * scaled_bessel(1, x) / x - 0.5) / x,
        *(0, 2.0**60, (7, 8), (17, 18), 4),
        beside=lambda x: 0.5 / x,
    ),
}


def decimals(values: Any) -> Any:
    return np.array([Decimal(mp.nstr(value, 60)) for value in values])


def samples(fit: Fit) -> tuple[Any, Any, Any]:
    """Points that crowd at the ends as Chebyshev's do, the values there, and the sums' sizes."""
    reach = 1 / (1 + mp.mpf(fit.scale) / (fit.high - fit.low))
    shares = [reach * mp.sinpi((k + 0.5) / mp.mpf(2 * POINTS)) ** 2 for k in range(POINTS)]
    xs = [fit.low + fit.scale * share / (1 - share) for share in shares]
    ys = [fit.f(x) for x in xs]
    sizes = [abs(y + fit.beside(x)) for x, y in zip(xs, ys, strict=True)]
    return decimals(xs), decimals(ys), decimals(sizes)


def solved(system: Any) -> Any:
    """The solution of a positive definite system, whose last column is its right side."""
    system = system.copy()
    for k in range(len(system)):
        row = system[k] / system[k, k]
        system -= np.outer(system[:, k], row)
        system[k] = row
    return system[:, -1]


def solved_in(dtype: str, system: Any, order: list[int]) -> Any:
    """`solved`, in numbers of that dtype. Later unknowns make up for earlier ones' rounding."""
    system, found = system[order][:, [*order, -1]], {}
    for unknown in order:
        found[unknown] = Decimal(float(np.dtype(dtype).type(solved(system)[0])))
        system[:, -1] -= system[:, 0] * found[unknown]
        system = system[1:, 1:]
    return np.array([found[unknown] for unknown in sorted(found)])


def fitted(fit: Fit, dtype: str, points: Any) -> tuple[list[float], list[float], float]:
    """The numerator and the denominator, highest first, and their largest relative error."""
    (xs, ys, sizes), (top, bottom) = points, getattr(fit, dtype)
    powers = np.array([xs**k for k in range(max(top, bottom) + 1)]).T
    rows = np.column_stack([powers[:, : top + 1], -ys[:, None] * powers[:, 1 : bottom + 1], ys])
    degrees = [*range(top + 1), *range(1, bottom + 1)]
    order = sorted(range(len(degrees)), key=degrees.__getitem__)
    below, weights = (1 + (xs - Decimal(fit.low)) / Decimal(fit.scale)) ** bottom, xs**0
    for turn in range(ROUNDS + 1):
        scaled = rows * (np.sqrt(weights) / (below * sizes))[:, None]
        system = scaled[:, :-1].T @ scaled
        found = solved(system) if turn < ROUNDS else solved_in(dtype, system, order)
        p, q = found[: top + 1], np.array([Decimal(1), *found[top + 1 :]])
        below = powers[:, : bottom + 1] @ q
        errors = abs(powers[:, : top + 1] @ p / below - ys) / sizes
        if turn > 2:
            weights = weights * errors / max(weights * errors) + Decimal("1e-40")
    assert min(below) > 0, "the denominator has a zero"
    # Over so long a range, the powers would overflow if the denominator began at 1.
    shrink = 2.0**-90 if fit.high > 1e9 else 1.0
    return [float(c) * shrink for c in p[::-1]], [float(c) * shrink for c in q[::-1]], max(errors)


def written(name: str, fit: Fit) -> str:
    """The source of one table."""
    lines = [f"# From {fit.low:g} to {fit.high:g}: {fit.meaning}", f"{name} = {{"]
    for dtype, high in (("float32", fit.high_in_float32 or fit.high), ("float64", fit.high)):
        *polynomials, error = fitted(fit, dtype, samples(fit._replace(high=high)))
        lines += [f'    "{dtype}": (  # relative error {float(error):.1e}']
        for terms in polynomials:
            texts = [f"{c:.9g}," if dtype == "float32" else f"{c!r}," for c in terms]
            rows = [" ".join(texts[k : k + 3]) for k in range(0, len(texts), 3)]
            lines += ["        (" + "\n         ".join(rows) + "),"]
        lines += ["    ),"]
    return "\n".join([*lines, "}"])


def save(tables: list[str]) -> None:
    head = '"""Numerators and denominators, highest power first, from `tools/fit_special.py`."""'
    TARGET.write_text("\n\n".join([head, "# fmt: off", *tables]) + "\n")


if __name__ == "__main__":
    save([written(name, fit) for name, fit in FITS.items()])

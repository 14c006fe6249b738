"""`python -m benchmarks.special_accuracy [NAME ...]`: rewrite the errors in docs/special.md."""

import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np
import scipy.special

import portarr as pa
from benchmarks import incomplete_exact

PAGE = Path(__file__).parents[1] / "docs" / "special.md"
DEVICES = {"NumPy": "numpy", "torch": "torch:cpu", "JAX": "jax:cpu:0", "MLX": "mlx"}
DTYPES = "float32", "float64"
HUGE, TINY = 1e308, 1e-307


class Span(NamedTuple):
    """A range of one argument. One that has no 0 and is wide is sampled by its logarithm."""

    low: float
    high: float

    def sample(self, random: np.random.Generator, dtype: str) -> float:
        if self.low * self.high <= 0 or 1 / 50 < self.high / self.low < 50:
            x = random.uniform(self.low, self.high)
        else:
            limits = np.finfo(dtype)
            ends = np.log(np.clip(np.abs(self), float(limits.tiny) * 4, float(limits.max) / 8))
            x = np.sign(self.low) * np.exp(random.uniform(min(ends), max(ends)))
        return float(np.array(x, dtype))


class Case(NamedTuple):
    """A row of the table."""

    name: str
    where: str
    exact: Callable[..., Any]
    ranges: Sequence[tuple[float, ...]]
    """Each has the least and the greatest value of each argument in turn."""
    bound: float = 5
    """The error that the tests allow, in units of the last place."""
    least: float = 0
    """Smaller results count as having this size, as they are beside a zero."""
    first: tuple[int, ...] = ()
    """Arguments that come before the arrays."""
    points: int = 2000
    """How many points the table measures."""
    margin: float = 4
    """Results are at least so many times the least normal number, as XLA drops smaller terms."""


def erfcx(x: Any) -> Any:
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 30 else mp.erfc(x) * mp.exp(x * x)


def erfcinv(y: Any) -> Any:
    z = mp.mpf(float(scipy.special.erfcinv(float(y))))
    return z + (mp.erfc(z) - y) * mp.exp(z * z) * mp.sqrt(mp.pi) / 2  # a step of Newton's


def erfinv(y: Any) -> Any:
    return erfcinv(1 - y) if abs(y) > 1e-10 else y * mp.sqrt(mp.pi) / 2


def log_ndtr(x: Any) -> Any:
    if x > 0:
        return mp.log1p(-mp.ncdf(-x))
    return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def gammaln(x: Any) -> Any:
    return mp.re(mp.loggamma(x))


def betaln(a: Any, b: Any) -> Any:
    with mp.extradps(int(mp.log10(2 + abs(a) + abs(b)))):
        return gammaln(a) + gammaln(b) - gammaln(a + b)


def polygamma(n: int) -> Callable[[Any], Any]:
    return lambda x: mp.psi(n, x)


def bessel(order: int, scaled: bool) -> Callable[[Any], Any]:
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x) * scaled)


_POSITIVE = [(TINY, 1), (0, 3), (3, 30), (30, HUGE)]
_MODERATE = [(1e-14, 1), (0, 3), (3, 30), (30, 1e17)]
_NEGATIVE = [(-1, -TINY), (-8, 0), (-1e4, -8)]
_TAILS = [(TINY, 1), (-2, 2), (-14, 14), (-38, 38)]
_UNIT = [(TINY, 1), (0, 1), (0.999, 1)]
_BESSEL = [(TINY, 1), (-4, 4), (4, 92), (92, 714)]
_PAIRS = [(0, 3, 0, 3), (1e-9, 1e15, 1e-9, 1e15), (TINY, HUGE, TINY, HUGE)]
_GAMMAS = [(1e-6, 1e3, 1e-9, 1e3), (0, 12, 0, 12), (0, 300, 0, 300), (1e8, 1.002e8) * 2]
_BETAS = [
    (1e-6, 1e8, 1e-6, 1e8, 1e-9, 1),
    (0, 20, 0, 20, 0, 1),
    (10, 3000, 1e-6, 20, 0.95, 1),
    (1e8, 1.001e8, 1e8, 1.001e8, 0.4995, 0.5005),
]
_TS = [(1e-6, 1e8, -1e20, -1e-9), (0.1, 1e8, -14, 4), (0, 30, -5, 5)]
_FS = [(1e-6, 1e8) * 3, (0, 40, 0, 40, 0, 5), (1e7, 1e8, 1e7, 1e8, 0.997, 1.003)]
_INCOMPLETE: dict[str, Sequence[tuple[float, ...]]] = {
    "gammainc gammaincc": _GAMMAS,
    "betainc": _BETAS,
    "stdtr": _TS,
    "fdtrc": _FS,
}

CASES = [
    Case("gammaln", "x > 0", gammaln, _POSITIVE),
    Case("gammaln", "x < 0 †", gammaln, _NEGATIVE, 16, least=1),
    Case("gamma", "x > 0", mp.gamma, [(TINY, 1), (0, 8), (8, 35.1), (35, 171.7)]),
    Case("gamma", "x < 0", mp.gamma, [(-1, -TINY), (-8, 0), (-40, -8), (-180, -40)], 7),
    Case("digamma", "x > 0", mp.digamma, _POSITIVE, 6),
    Case("digamma", "x < 0 †", mp.digamma, _NEGATIVE, 32, least=1),
    Case("polygamma", "n = 1", polygamma(1), [*_POSITIVE, (-20, 0)], 10, first=(1,)),
    Case("polygamma", "n = 4, x > 0", polygamma(4), _POSITIVE, 12, first=(4,), margin=1e7),
    Case("polygamma", "n = 20, x > 0", polygamma(20), _MODERATE, 128, first=(20,), margin=1e7),
    Case("betaln", "a, b > 0 †", betaln, _PAIRS, 32, least=1),
    Case("betaln", "a, b from −20 to 20 †", betaln, [(-20, 20, -20, 20)], 128, least=1),
    Case("beta", "a, b from 0 to 10", mp.beta, [(0, 10, 0, 10)], 64),
    Case("erf", "", mp.erf, [(TINY, 1), (-1, 1), (-6, 6)]),
    Case("erfc", "", mp.erfc, _TAILS),
    Case("erfcx", "", erfcx, [*_TAILS, (30, HUGE)]),
    Case("erfinv", "", erfinv, [*_UNIT, (-1, 0)]),
    Case("erfcinv", "", erfcinv, [*_UNIT, (1, 2)]),
    Case("ndtr", "", mp.ncdf, _TAILS),
    Case("log_ndtr", "", log_ndtr, [*_TAILS, (-1e150, -38)], 6),
    Case("ndtri", "", lambda p: -mp.sqrt(2) * erfcinv(2 * p), _UNIT),
    Case("expit", "", mp.sigmoid, [(-3, 3), (-90, 40), (-710, 0)]),
    Case("log_expit", "", lambda x: -mp.log1p(mp.exp(-x)), [(-3, 3), (-90, 90), (-710, 710)]),
    Case("logit", "", lambda p: mp.log(p / (1 - p)), [*_UNIT, (0.499, 0.501)]),
    Case("xlogy", "", lambda x, y: x * mp.log(y), _PAIRS),
    Case("xlog1py", "", lambda x, y: x * mp.log1p(y), [*_PAIRS, (-3, 3, -1, 0)], 6),
    Case("entr", "", lambda x: -x * mp.log(x), _POSITIVE),
    Case("rel_entr", "", lambda x, y: x * mp.log(x / y), [*_PAIRS, (1, 1.001, 1, 1.001)], 6),
    Case("i0", "", bessel(0, False), _BESSEL, 6),
    Case("i0e", "", bessel(0, True), [*_BESSEL, (700, HUGE)]),
    Case("i1", "", bessel(1, False), _BESSEL, 7),
    Case("i1e", "", bessel(1, True), [*_BESSEL, (700, HUGE)]),
    *(
        Case(name, "1e-6 to 1e8 ‡", getattr(incomplete_exact, name), ranges, 9000, points=400)
        for names, ranges in _INCOMPLETE.items()
        for name in names.split()
    ),
]


class Sample(NamedTuple):
    """Arguments, and the exact results as the sums of two float64s."""

    args: list[Any]
    high: Any
    low: Any


@mp.workdps(40)
def sampled(case: Case, dtype: str, count: int) -> Sample:
    """So many points of a case, at which the result neither overflows nor is nearly subnormal."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    rows: list[tuple[float, ...]] = []
    while len(rows) < count:
        for ends in case.ranges:
            spans = map(Span, ends[::2], ends[1::2])
            point = [span.sample(random, dtype) for span in spans]
            try:
                y = case.exact(*map(mp.mpf, point))
            except (ValueError, ZeroDivisionError):  # at a pole
                continue
            if float(limits.tiny) * case.margin < abs(y) < float(limits.max) * 0.999:
                rows.append((*point, float(y), float(y - float(y))))
    *args, high, low = np.array(rows[:count]).T
    return Sample([x.astype(dtype) for x in args], high, low)


def error(case: Case, sample: Sample, device: str, compiled: bool) -> float:
    """The largest error, in units of the last place."""
    function = getattr(pa.special, case.name)
    function = pa.compile(function) if compiled else function
    y = pa.to_device(function(*case.first, *pa.to_device(sample.args, device)), "numpy")
    size = np.maximum(abs(sample.high), case.least).astype(y.dtype)
    return float(np.max(abs((y - sample.high) - sample.low) / np.spacing(size)))


def row(case: Case) -> str:
    samples = [sampled(case, dtype, case.points) for dtype in DTYPES]
    cells = [f"`{case.name}`", case.where]
    for device in DEVICES.values():
        worst = [np.max([error(case, x, device, way) for way in (False, True)]) for x in samples]
        cells.append(" / ".join(f"{x:.1f}" if x < 10 else f"{x:.0f}" for x in worst))
    return "| " + " | ".join(cells) + " |"


def main(names: Sequence[str]) -> None:
    """Measure the functions of these names, or all, and keep the table's other rows."""
    import jax

    jax.config.update("jax_enable_x64", True)
    measured = []
    for case in CASES:
        if case.name in names or not names:
            measured.append(row(case))
            print(measured[-1], flush=True)
    page = PAGE.read_text()
    table = re.search(r"^\| function \| where \|.*\n.*\n((?:\|.*\n)*)", page, re.M)
    assert table is not None
    rows = {tuple(line.split("|")[1:3]): line + "\n" for line in table[1].splitlines() + measured}
    PAGE.write_text(page[: table.start(1)] + "".join(rows.values()) + page[table.end(1) :])


if __name__ == "__main__":
    main(sys.argv[1:])

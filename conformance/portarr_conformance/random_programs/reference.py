"""What a program should give: its text, run with torch in float64 behind `pa` and `xp`."""

import functools
import math
import re
from types import SimpleNamespace
from typing import Any, NamedTuple

import array_api_compat.torch as compat
import numpy as np
import torch

from portarr.plugin import FLOATING, Host
from portarr_conformance.random_programs import oracles_torch
from portarr_conformance.random_programs.source import Source

_ASSIGNMENT = re.compile(r"^( *)((?:v\d+,? ?)+) = .*$", re.MULTILINE)
_MIXER = 0x2545F4914F6CDD1D
_MARK = 37
"""The last six bits of a value that has been scrambled."""


def _astype(x: Any, dtype: Any) -> Any:
    """A floating array keeps the cast's rounding, but stays float64."""
    y = x.to(dtype)
    return y.double() if y.is_floating_point() else y.cdouble() if y.is_complex() else y


def _creating(create: Any) -> Any:
    return lambda *args, **options: _astype(y := create(*args, **options), y.dtype)


def _namespace() -> Any:
    xp = SimpleNamespace(**vars(compat))
    xp.astype, xp.clip, xp.bfloat16, xp.float16 = _astype, torch.clamp, torch.bfloat16, torch.half
    xp.floor_divide = lambda a, b: torch.floor_divide(a.detach(), b.detach())
    xp.asarray, xp.arange, xp.full = map(_creating, (_asarray, compat.arange, compat.full))
    xp.take_along_axis = lambda x, index, axis: torch.gather(x, axis, index.long())
    xp.nextafter = lambda a, b: (
        (a - a.detach()) * (a != b) + torch.nextafter(a.detach(), b.detach())
    )
    xp.hypot, xp.std = oracles_torch.hypot, oracles_torch.std
    return xp


def _asarray(x: Any, dtype: Any = None, copy: bool = False) -> Any:
    return x.clone() if copy else torch.tensor(x, dtype=dtype)


XP = _namespace()


def scope() -> dict[str, Any]:
    """The globals in which a program's lines compute the reference."""
    return {"xp": XP, "pa": SimpleNamespace(**vars(oracles_torch), namespace=lambda *_: XP)}


def evaluated(text: str, name: str | None = None) -> Any:
    """The NumPy arrays that an expression gives, or that a statement gives to `name`."""
    names = {"rng": np.random.default_rng}
    if name is None:
        return eval(text, names)
    exec(text, names)
    return names[name]


def tensor(x: Host) -> Any:
    return torch.from_numpy(np.array(x, np.float64 if x.dtype.name in FLOATING else x.dtype))


class Rounding(NamedTuple):
    """One way to err as a dtype might. Equal values stay equal, and none is rounded twice."""

    step: float
    """The error: relative above the size `floor`, and absolute below it, as a difference's is."""
    floor: float
    scrambles: bool
    """Whether values that are nearly equal change their order. If not, they become equal."""
    seed: int

    def of(self, x: Any) -> Any:
        if not self.seed:  # to a binary fraction, which a value may then equal exactly
            (fraction, power), unit = x.frexp(), self.step / 4  # a half precision's last bit
            return ((fraction / unit).round() * unit).ldexp(power)
        steps = (x / self.floor).asinh() / self.step
        if not self.scrambles:
            phase = self.seed * 0.618 % 1
            return (((steps + phase).round() - phase) * self.step).sinh() * self.floor
        bits = x.view(torch.int64)
        noise = (((bits ^ (bits >> 29)) + self.seed) * _MIXER * (2 * self.seed + 1)) / 2.0**64
        moved = (((steps + noise) * self.step).sinh() * self.floor).view(torch.int64)
        return torch.where(bits & 63 == _MARK, bits, moved & -64 | _MARK).view(torch.float64)


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, rounding: Rounding) -> Any:
        context.rounding = rounding
        return rounding.of(x)

    @staticmethod
    def backward(context: Any, dy: Any) -> Any:
        # A rule that reads a rounded result errs differently for each element of an even `dy`.
        step, floor, _, seed = context.rounding
        noise = np.random.default_rng(seed).uniform(-step / 2, step / 2, dy.shape)
        noisy = dy + (dy.abs() + floor) * torch.tensor(noise)
        if not seed and step == 2.0**-9:  # a sum of many gradients may overflow float16
            noisy = torch.where(dy.abs() > 65504, dy * math.inf, noisy)
        return noisy, None


def _saturating(function: Any, rounding: Rounding) -> Any:
    """`tanh` or `sigmoid`, whose slope is found as a difference from its rounded result."""

    def rounded(x: Any) -> Any:
        noise = np.random.default_rng(rounding.seed).uniform(-0.5, 0.5, x.shape) * rounding.step
        return _Rounded.apply(function(x), rounding) + (x - x.detach()) * torch.tensor(noise)

    return rounded


def _round_inside_operations(pa: Any, rounding: Rounding) -> None:
    xp = SimpleNamespace(**vars(XP) | {"tanh": _saturating(torch.tanh, rounding)})
    xp.mean = lambda *args, **options: _Rounded.apply(XP.mean(*args, **options), rounding)
    random = np.random.default_rng(rounding.seed)
    # An imaginary part that is exactly 0 in one FFT is rounding noise in another.
    xp.imag = lambda z: XP.imag(z) + torch.tensor(random.uniform(-1, 1, z.shape) * rounding.step)
    pa.namespace, pa.sigmoid = lambda *_: xp, _saturating(torch.sigmoid, rounding)
    pa.attention = functools.partial(pa.attention, rounded=lambda x: _Rounded.apply(x, rounding))


def _uses(rounding: Rounding) -> Any:
    """Each use of a value rounds its own share of the gradient, and those shares may cancel."""
    random = np.random.default_rng(rounding.seed)

    def used(x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and x.requires_grad and x.is_floating_point()):
            return x
        noise = torch.tensor(random.uniform(-0.5, 0.5, x.shape) * rounding.step)
        (alias := x.clone()).register_hook(lambda dx: None if dx is None else dx * (1 + noise))
        return alias

    return used


def _with_rounding(statement: re.Match[str]) -> str:
    left, _, right = statement[0].partition(" = ")
    right = re.sub(r"(?<!; )\bv\d+\b", r"used(\g<0>)", right)  # but not the target of a write
    return f"{left} = {right}; [{statement[2]}] = coarse({statement[2]})"


def expected(source: Source, rounding: Rounding | None = None) -> list[Host]:
    """The outputs and then any gradients; exact, or with each statement's results rounded."""

    def coarse(*values: Any) -> list[Any]:
        return [_Rounded.apply(x, rounding) if x.is_floating_point() else x for x in values]

    names, text = scope(), source.function
    if rounding:
        _round_inside_operations(names["pa"], rounding)
        names["coarse"] = coarse
        names["used"], text = _uses(rounding), _ASSIGNMENT.sub(_with_rounding, text)
    exec(text, names)
    trained, others = ([*map(tensor, own)] for own in evaluated(source.arguments, "arguments"))
    trained = [x.requires_grad_(source.differentiated) for x in trained]
    results = names["f"](*(coarse(*own) if rounding else own for own in (trained, others)))
    if source.differentiated:
        loss, outputs = results
        loss = loss + sum(x.sum() * 0 for x in trained)
        results = [*outputs, *torch.autograd.grad(loss, trained)]
    return [y.detach().numpy() for y in results]


def bounds_of(y: Any) -> tuple[float, float]:
    """The least and the greatest element, which are NaN if there is none."""
    if not y.numel():
        return math.nan, math.nan
    return y.min().item(), y.max().item()

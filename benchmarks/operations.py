"""Activations, norms, losses and indexing on NumPy against torch's, with their gradients."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional as F

import portarr as pa
from benchmarks.harness import Row, compare, memory, show

Function = Callable[..., Any]


class Case(NamedTuple):
    """Two functions of the floats of `shapes`, which get gradients, and then of `fixed` arrays."""

    work: str
    ours: Function
    theirs: Function
    shapes: list[tuple[int, ...]]
    fixed: tuple[Any, ...] = ()
    target: float = 1.25

    @property
    def label(self) -> str:
        return f"{self.work}, {self.shapes[0]}"

    def floats(self) -> list[Any]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32) for shape in self.shapes]

    def our_gradients(self, compiled: bool = True) -> Function:
        """A function of the floats, `dy` and the fixed arrays."""
        ours = self.ours

        def both(floats: list[Any], dy: Any, fixed: Any) -> Any:
            y, pullback = pa.vjp(lambda floats: ours(*floats, *fixed), floats)
            return y, pullback(dy)

        return pa.compile(both) if compiled else both


def _elementwise(batch: int) -> Iterator[Case]:
    shape = batch, 128, 768
    renamed = {"log_sigmoid": F.logsigmoid, "erf": torch.erf}
    names = ["sigmoid", "silu", "softplus", "mish", "hardswish", "leaky_relu", "elu", *renamed]
    for name in names:
        yield Case(name, getattr(pa, name), renamed.get(name) or getattr(F, name), [shape])
    target = np.random.default_rng(1).random(shape, np.float32)
    losses = pa.binary_cross_entropy, F.binary_cross_entropy_with_logits
    yield Case("binary_cross_entropy", *losses, [shape], (target,))


def _rows(batch: int) -> Iterator[Case]:
    logits, ids = (16 * batch, 8192), np.random.default_rng(1).integers(0, 8192, 16 * batch)
    ids[::4] = -100
    options: dict[str, Any] = {"ignore_index": -100, "label_smoothing": 0.1}
    yield Case(
        "cross_entropy, padded and smoothed",
        partial(pa.cross_entropy, **options),
        partial(F.cross_entropy, **options),
        [logits],
        (ids,),
    )
    yield Case("logsumexp", lambda x: pa.logsumexp(x, -1), lambda x: x.logsumexp(-1), [logits])
    yield Case("top_k of 40", lambda x: pa.top_k(x, 40)[0], lambda x: x.topk(40)[0], [logits])
    yield Case(
        "rms_norm",
        pa.rms_norm,
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        [(batch, 128, 768), (768,)],
    )


def _images(batch: int) -> Iterator[Case]:
    planes, small = (batch, 64, 56, 56), (batch, 64, 28, 28)
    affine, running = [planes, (64,), (64,)], (np.zeros(64, np.float32), np.ones(64, np.float32))
    yield Case(
        "group_norm",
        lambda x, w, b: pa.group_norm(x, 8, w, b),
        lambda x, w, b: F.group_norm(x, 8, w, b),
        affine,
    )
    yield Case(
        "batch_norm",
        lambda x, w, b, mean, var: pa.batch_norm(x, mean, var, w, b),
        lambda x, w, b, mean, var: F.batch_norm(x, mean, var, w, b),
        affine,
        running,
    )
    yield Case(
        "batch_norm_train",
        lambda x, w, b, mean, var: pa.batch_norm_train(x, mean, var, w, b)[0],
        lambda x, w, b, mean, var: F.batch_norm(x, mean.clone(), var.clone(), w, b, True),
        affine,
        running,
    )
    yield Case(
        "conv_transpose",
        partial(pa.conv_transpose, stride=2, padding=1),
        partial(F.conv_transpose2d, stride=2, padding=1),
        [small, (64, 32, 4, 4), (32,)],
    )
    modes: dict[Any, str] = {"nearest": "nearest", "linear": "bilinear"}
    for ours, theirs in modes.items():
        yield Case(
            f"resize, {ours}",
            partial(pa.resize, size=56, mode=ours),
            partial(F.interpolate, size=56, mode=theirs),
            [small],
        )
    for mode in "constant", "reflect":
        yield Case(
            f"pad, {mode}",
            partial(pa.pad, widths=[(0, 0), (0, 0), (2, 2), (2, 2)], mode=mode),
            partial(F.pad, pad=[2] * 4, mode=mode),
            [planes],
        )


def _segments(batch: int) -> Iterator[Case]:
    rng, count, segments = np.random.default_rng(1), 6250 * batch, 500 * batch
    yield Case(
        "segment sum",
        lambda values, x, index: pa.scatter(x, index, values, reduce="sum"),
        lambda values, x, index: x.clone().index_add_(0, index, values),
        [(count, 64), (segments, 64)],
        (rng.integers(0, segments, count),),
        target=1,
    )
    yield Case(
        "segment maximum",
        lambda values, x, index: pa.scatter(x, index, values, reduce="max"),
        lambda values, x, index: x.scatter_reduce(
            0, index[:, None].expand_as(values), values, "amax"
        ),
        [(count, 64), (segments, 64)],
        (rng.integers(0, segments, count),),
    )
    yield Case(
        "scatter",
        lambda x, values, index: pa.scatter(x, index, values),
        lambda x, values, index: x.index_copy(0, index, values),
        [(count // 2, 64), (count // 4, 64)],
        (rng.permutation(count // 2)[: count // 4],),
    )


def _contractions(batch: int) -> Iterator[Case]:
    equations: dict[str, list[tuple[int, ...]]] = {
        "bhqd,bhkd->bhqk": [(batch, 12, 128, 64)] * 2,
        "bi,oij,bj->bo": [(32 * batch, 64), (32, 64, 64), (32 * batch, 64)],
    }
    for equation, shapes in equations.items():
        both = partial(pa.einsum, equation), partial(torch.einsum, equation)
        yield Case(f"einsum `{equation}`", *both, shapes)


def _samples(batch: int) -> Iterator[Case]:
    rows = 8 * batch, 4096
    yield Case("median", lambda x: pa.median(x, 1), lambda x: x.quantile(0.5, 1), [rows])
    yield Case(
        "cumulative_max", partial(pa.cumulative_max, axis=1), lambda x: x.cummax(1)[0], [rows]
    )
    yield Case(
        "cumulative_logsumexp",
        partial(pa.cumulative_logsumexp, axis=1),
        lambda x: x.logcumsumexp(1),
        [rows],
    )
    yield Case(
        "grid_sample",
        pa.grid_sample,
        partial(F.grid_sample, align_corners=False),
        [(batch, 16, 56, 56), (batch, 56, 56, 2)],
    )


def _beside_numpy() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    x, ids = rng.standard_normal(1_000_000), rng.integers(0, 1000, 1_000_000)
    xs, ys = np.sort(rng.standard_normal(1000)), rng.standard_normal(1000)
    pairs: dict[str, tuple[Function, Function, tuple[Any, ...]]] = {
        "median": (pa.median, np.median, (x,)),
        "interp among 1,000 knots": (pa.interp, np.interp, (x, xs, ys)),
        "bincount": (partial(pa.bincount, length=1000), np.bincount, (ids, x)),
    }
    for work, (ours, theirs, arrays) in pairs.items():
        np.testing.assert_allclose(ours(*arrays), theirs(*arrays), atol=1e-9)
        peers = {"NumPy": partial(theirs, *arrays)}
        yield compare(f"{work}, a million values", partial(ours, *arrays), peers, 1.25, rounds=3)


def cases(batch: int) -> Iterator[Case]:
    for family in _elementwise, _rows, _images, _segments, _contractions, _samples:
        yield from family(batch)


def _timed(case: Case) -> Iterator[Row]:
    floats, fixed = case.floats(), [*map(torch.from_numpy, case.fixed)]
    leaves = [torch.from_numpy(x).requires_grad_() for x in floats]
    ours = partial(case.ours, *floats, *case.fixed)
    theirs = partial(case.theirs, *[x.detach() for x in leaves], *fixed)
    # Equal for a tie, which torch's `topk` may order otherwise; not `y`, which a norm would cancel.
    dy = np.asarray(np.cos(ours()))

    def their_gradients() -> Any:
        y = case.theirs(*leaves, *fixed)
        return y.detach(), torch.autograd.grad(y, leaves, torch.from_numpy(dy))

    our_gradients = partial(case.our_gradients(), floats, dy, case.fixed)
    for found, expected in zip(*map(pa.leaves, (our_gradients(), their_gradients())), strict=True):
        limit = 1e-3 * float(expected.abs().max())
        np.testing.assert_allclose(found, expected, rtol=0, atol=limit, err_msg=case.work)
    yield compare(case.label, ours, {"torch": theirs}, case.target, rounds=3)
    yield compare(
        f"{case.work} and its gradient", our_gradients, {"torch": their_gradients}, 1.25, rounds=3
    )
    if case.work in ("leaky_relu", "batch_norm"):  # an eager `vjp` copies its argument and result
        eager = partial(case.our_gradients(compiled=False), floats, dy, case.fixed)
        work = f"{case.work} and its gradient, not compiled"
        yield compare(work, eager, {"torch": their_gradients}, 1.25, rounds=3)


def _held(case: Case) -> Iterator[Row]:
    floats = case.floats()
    yield memory(case.label, case.ours, *floats, *case.fixed)
    yield memory(
        f"{case.work} and its gradient",
        lambda *arrays: case.our_gradients()(*arrays),  # a new one, which has kept no memory
        floats,
        case.ours(*floats, *case.fixed),
        case.fixed,
    )


def rows() -> Iterator[Row]:
    for case in cases(32):
        yield from _timed(case)
    yield from _beside_numpy()
    for case in cases(320):
        yield from _held(case)


if __name__ == "__main__":
    show(rows())

"""`einsum`, as matrix products of two arrays at a time.

A route gets arrays of one dtype, and an equation with an arrow, no spaces and no ellipsis. A letter
stands for one length in all the arrays.
"""

import functools
import math
import re
import string
from typing import Any, TypeAlias

import numpy as np

from portarr.dispatch.arrays import as_array, common_backend, dtype_of, namespace
from portarr.dispatch.backend import A, Array
from portarr.dispatch.constant_result import constant_result
from portarr.dispatch.dtypes import INTEGER
from portarr.dispatch.op import checks_for
from portarr.errors import ArgumentError, ArgumentTypeError
from portarr.ops.composite import Composite
from portarr.ops.operands import NUMERIC, promoted, reshaped
from portarr.ops.products import _matmul

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Term: TypeAlias = tuple[Array, str]
"""An array, and a letter for each of its axes."""

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _arranged(term: Term, letters: str) -> Array:
    x, order = term
    return x if order == letters else namespace(x).permute_dims(x, tuple(map(order.index, letters)))


def _only(term: Term, needed: str) -> Term:
    """The term with the diagonal of each repeated letter, summed over those that are not needed."""
    x, letters = term
    xp = namespace(x)
    while twice := [letter for letter in letters if letters.count(letter) > 1]:
        pair = letters.index(twice[0]), letters.rindex(twice[0])
        length = x.shape[pair[0]]
        x = xp.permute_dims(x, (*(i for i in range(x.ndim) if i not in pair), *pair))
        x = reshaped(x, (*x.shape[:-2], length * length))[..., :: length + 1]
        letters = "".join([letter for i, letter in enumerate(letters) if i not in pair]) + twice[0]
    if axes := tuple([i for i, letter in enumerate(letters) if letter not in needed]):
        x = as_array(xp.sum(x, axis=axes, dtype=x.dtype if dtype_of(x) in INTEGER else None))
    return x, "".join([letter for letter in letters if letter in needed])


def _product(first: Term, second: Term, needed: str) -> Term:
    """The product of two terms, summed over the letters that are not needed."""
    first, second = _only(first, needed + second[1]), _only(second, needed + first[1])
    (a, left), (b, right) = first, second
    lengths = dict(zip(left + right, (*a.shape, *b.shape), strict=True))
    batch = "".join([c for c in left if c in right and c in needed])
    inner = "".join([c for c in left if c in right and c not in needed])
    rows, columns = ("".join([c for c in side if c not in batch + inner]) for side in (left, right))

    def matrices(term: Term, *groups: str) -> Array:
        merged = [math.prod([lengths[c] for c in group]) for group in (*batch, *groups)]
        return reshaped(_arranged(term, batch + "".join(groups)), merged)

    a, b = matrices(first, rows, inner), matrices(second, inner, columns)
    letters = batch + rows + columns
    return reshaped(_matmul(a, b) if inner else a * b, [lengths[c] for c in letters]), letters


@functools.lru_cache(256)
def _searched(equation: str, shapes: Shapes) -> list[tuple[int, ...]]:
    blanks = [np.broadcast_to(0.0, shape) for shape in shapes]
    search: Any = "optimal" if len(shapes) <= 5 else "greedy", 2**62
    return np.einsum_path(equation, *blanks, optimize=search)[0][1:]


@constant_result
def _path(equation: str, shapes: Shapes) -> list[tuple[int, ...]]:
    """The positions of the terms that each product takes out. Its result goes last."""
    return _searched(equation, shapes)


@Composite
def _einsum(equation: str, *arrays: Array) -> Array:
    inputs, output = equation.split("->")
    terms, shapes = list(zip(arrays, inputs.split(","), strict=True)), [x.shape for x in arrays]
    path = _path(equation, tuple(map(tuple, shapes))) if len(terms) > 2 else [range(len(terms))]
    for step in path:
        taken = [terms.pop(i) for i in sorted(step, reverse=True)]
        term = taken.pop()
        while taken:
            other = taken.pop()
            needed = output + "".join([letters for _, letters in terms + taken])
            term = _product(term, other, needed)
        terms.append(term)
    return _arranged(_only(terms[0], output), output)


def _explicit(equation: str, shapes: Shapes) -> tuple[list[str], str, dict[str, int]]:
    """The letters of each array and of the result, with no ellipsis; and each letter's length."""

    def wrong(problem: str) -> ArgumentError:
        got = ", ".join(map(str, shapes))
        return ArgumentError(f"einsum: in {equation!r}, {problem}; got shapes {got}")

    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = list(inputs.split(","))  # torch.compile cannot write to the list that `split` gives
    spare = "".join([c for c in string.ascii_letters if c not in equation])
    if not all(map(_TERM.fullmatch, (*terms, output))):
        raise wrong("each term must be letters, with at most one '...'")
    if len(terms) != len(shapes):
        raise wrong(f"{len(terms)} terms need as many arrays, not {len(shapes)}")
    lengths: dict[str, int] = {}
    widest = 0
    for i, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        extra = len(shape) - len(term.replace("...", ""))
        if not 0 <= extra <= (len(spare) if "..." in term else 0):
            raise wrong(f"{term!r} needs a letter for each of the {len(shape)} axes of array {i}")
        terms[i], widest = term.replace("...", spare[:extra][::-1]), max(widest, extra)
        for letter, length in zip(terms[i], shape, strict=True):
            known = lengths.get(letter, 1)
            if length != shape[terms[i].index(letter)] or len({1, known, length}) > 2:
                label = "..." if letter in spare else letter
                raise wrong(f"{label!r} stands for lengths that do not broadcast")
            lengths[letter] = length if known == 1 else known
    if not arrow:
        output = "..." + "".join(sorted([c for c in lengths if inputs.count(c) == 1]))
    output = output.replace("...", spare[:widest][::-1])
    if len(set(output) & set(lengths)) < len(output):
        raise wrong("each letter of the result must be an input's, and appear once")
    return terms, output, lengths


@checks_for(_einsum)
def einsum(equation: str, *arrays: A) -> A:
    """The sum of products that `equation` describes, as by `numpy.einsum`, in a cheap order.

    >>> einsum("ij,jk,k->i", np.eye(2), np.ones((2, 3)), np.arange(3.0))
    array([3., 3.])
    """
    if not isinstance(equation, str) or not arrays:
        raise ArgumentTypeError("einsum takes an equation such as 'ij,jk->ik', and then its arrays")
    operands = promoted("einsum", NUMERIC, {f"array {i}": x for i, x in enumerate(arrays)})
    common_backend("einsum", operands)
    terms, output, lengths = _explicit(equation, tuple([tuple(x.shape) for x in operands]))
    for i, x in enumerate(operands):  # an axis that would be broadcast is left out
        kept = [c for c, length in zip(terms[i], x.shape, strict=True) if length == lengths[c]]
        operands[i], terms[i] = reshaped(x, [lengths[c] for c in kept]), "".join(kept)
    return _einsum(f"{','.join(terms)}->{output}", *operands)

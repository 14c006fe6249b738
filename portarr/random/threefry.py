"""The generator, in wrapping int32 arithmetic. A word is 32 bits with no sign, kept in an int32."""

from typing import TypeAlias

from portarr.dispatch.backend import Array
from portarr.dispatch.dtypes import working_dtype
from portarr.standard.rule_namespace import RuleNamespace

Words: TypeAlias = tuple[Array, ...]

TOP_BIT = -(2**31)
_PARITY = 0x1BD11BDA
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def as_word(number: int) -> int:
    """The int32 that has the number's lowest 32 bits."""
    return (number - TOP_BIT) % 2**32 + TOP_BIT


def top(word: Array, count: int) -> Array:
    """The word's highest `count` bits, as a number from 0 up."""
    return (word >> (32 - count)) & ((1 << count) - 1)


def threefry(key: Words, counter: Array, block: int = 0) -> Words:
    """The 20 rounds of Threefry-2x32 on the pair `(block, counter)`.

    Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", SC 2011.
    """
    keys = *key, key[0] ^ key[1] ^ _PARITY
    a, b = keys[0] + block if block else keys[0], counter + keys[1]
    for turn in range(1, 6):
        for by in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = ((b << by) | top(b, by)) ^ a
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return a, b


MANTISSA = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}


def unit(xp: RuleNamespace, words: Words, dtype: str, like: Array = None) -> Array:
    """A multiple of the epsilon of `dtype` in [0, 1), of the bits that `jax.random.uniform` takes.

    It is held in the dtype of `like`, or else in `working_dtype(dtype)`.
    """
    (a, b), wide = words, getattr(xp, working_dtype(dtype)) if like is None else like.dtype
    if dtype == "float64":
        upper, lower = xp.astype(a ^ TOP_BIT, wide), xp.astype(top(b, 20), wide)
        return (upper * 2.0**-32 + 0.5) + lower * 2.0**-52
    count, unused = MANTISSA[dtype], {"bfloat16": 24, "float16": 16, "float32": 0}[dtype]
    word = (a ^ b) << unused if unused else a ^ b
    return xp.astype(top(word, count), wide) * 2.0**-count


def open_unit(xp: RuleNamespace, words: Words) -> Array:
    """A number strictly between 0 and 1: a float32 of one word, or a float64 of two.

    Unlike those of `unit`, the numbers near 0 lie closer together, and so make a finer tail.
    """
    wide = "float32" if len(words) == 1 else "float64"
    x: Array = 0.5
    for word in reversed(words):
        signed = xp.astype(word, getattr(xp, wide))
        x = (xp.where(word < 0, signed + 2.0**32, signed) + x) * 2.0**-32
    return xp.minimum(x, 1 - 2.0 ** -(MANTISSA[wide] + 1))

"""Pairs of bfloat16 in 32-bit lanes, which one instruction multiplies and adds to float32 sums.

A pair is two neighbouring terms of one sum, the earlier in the low half. It is held as a float32.
"""

from portarr_ext.host.llvm.code import Code, Lanes


def paired(first: Lanes, second: Lanes) -> Lanes:
    """The pairs of two vectors of bfloat16, which were loaded as float32."""
    return (first.view("uint32") >> 16 | second.view("uint32")).view("float32")


class _Halves:
    """Pairs as the instruction's operand, with a lane for each half."""

    def __init__(self, code: Code, pairs: Lanes) -> None:
        self.type = f"<{2 * pairs.width} x bfloat>"
        self.name = code.named(f"bitcast {pairs} to {self.type}")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def dots_plus(a: Lanes, b: Lanes, totals: Lanes) -> Lanes:
    """`totals` plus the dot product in each lane. The CPU takes subnormal numbers as zero."""
    code, width = totals.code, totals.width
    args = [totals, _Halves(code, a), _Halves(code, b)]
    return code.call(f"llvm.x86.avx512bf16.dpbf16ps.{32 * width}", args, "float32", width)

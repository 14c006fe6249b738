"""The kernel of a table. Each block takes a piece of one row, so it serves rows of any size."""

from collections.abc import Iterator

from portarr_ext.cuda.driver import THREADS
from portarr_ext.cuda.source import C_TYPES
from portarr_ext.cuda.terms import accumulated, across_threads, begun, defined, stored
from portarr_ext.lowering.steps import Table
from portarr_ext.lowering.terms import REDUCTIONS, varying

MOST_OPERANDS = 256
"""The operands that fill the 4 KB which every GPU and version of CUDA lets a kernel take."""


def lines(table: Table) -> Iterator[str]:
    """The statements for one block, which knows its `piece` and its row's `size`."""
    nest = table.nest
    varies = varying(nest.terms, [any(x.strides) for x in nest.reads])
    sums = [i for i, term in enumerate(nest.terms) if term.op in REDUCTIONS]
    for i in range(len(nest.terms)):
        if i in sums:
            yield begun(nest, i)
        elif not varies[i]:
            yield defined(nest, i)
    loaded = {
        leaf: nest.reads[leaf]
        for i, (op, _, _, leaf) in enumerate(nest.terms)
        if op == "load" and varies[i]
    }
    written = {n: y for n, y in enumerate(nest.writes, len(nest.reads)) if any(y.strides)}
    aligned = " && ".join(f"is_aligned(p{n})" for n in (*loaded, *written)) or "true"
    yield f"const bool aligned = {aligned};"
    yield f"each_pack<{table.piece}, {THREADS}>(piece, size, aligned, [&](auto width, i64 first) {{"
    yield "constexpr int N = decltype(width)::value;"
    # Every load comes before any store, since a result may have the place of an operand.
    yield from (f"const auto in{n} = pack_at<N>(p{n} + first);" for n in loaded)
    yield from (f"Pack<{C_TYPES[y.dtype]}, N> out{n};" for n, y in written.items())
    yield "each_turn<N>([&](int j) { const i64 i0 = first + j;"
    for i, term in enumerate(nest.terms):
        if varies[i]:
            yield defined(nest, i, f"widen(in{term.leaf}.lane[j])")
    yield from (accumulated(nest, i) for i in sums)
    for n, y in written.items():
        yield f"out{n}.lane[j] = ({C_TYPES[y.dtype]})(v{nest.stores[n - len(nest.reads)].term});"
    yield "});"
    yield from (f"*reinterpret_cast<decltype(out{n})*>(p{n} + first) = out{n};" for n in written)
    yield "});"
    yield from (across_threads(nest, i, "over_block") for i in sums)
    for i in table.by_piece:
        yield f"if (!threadIdx.x) {{ p{i} += piece; {stored(nest, i - len(nest.reads))} }}"

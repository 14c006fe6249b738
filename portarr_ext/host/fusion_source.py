"""The numba source of a graph's kernels.

Each stage is a function of a range of *pieces*. A piece is a row of the table, a first element
and an end. All arguments are integers, addresses for the most part, which numba compiles quickest.
"""

from portarr.fusion import Graph, Stage, stages

_TEMPLATES = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "negative": "-{0}",
    "abs": "abs({0})",
    "broadcast": "{0}",
    "equal": "{0} == {1}",
    "not_equal": "{0} != {1}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "greater": "{0} > {1}",
    "greater_equal": "{0} >= {1}",
    "logical_and": "{0} & {1}",
    "logical_or": "{0} | {1}",
    "logical_xor": "{0} ^ {1}",
    "logical_not": "not {0}",
    "where": "raw.select({0}, {1}, {2})",
    "maximum": "raw.select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "raw.select(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "sign": "raw.select({0} > zero, one, raw.select({0} < zero, -one, {0} + zero))",
    "round": "np.rint({0})",
    **{name: f"np.{name}({{0}})" for name in ("floor", "ceil", "trunc")},
}
_REDUCERS = {
    "sum": ("0.0", "raw.accumulate({0}, {1})"),
    "max": ("real(-math.inf)", _TEMPLATES["maximum"]),
    "min": ("real(math.inf)", _TEMPLATES["minimum"]),
}


def reductions(graph: Graph) -> list[int]:
    """The graph's reductions, in the order of the columns that hold their results."""
    return [node for stage in stages(graph) for node in stage.reductions]


def source(graph: Graph, targets: tuple[int, ...]) -> str:
    """A module whose `stages` are the graph's kernels."""
    lines = ["import math", "from portarr_ext.host import intrinsics as raw"]
    lines.append(f"real = np.{graph.dtype}")
    for number, stage in enumerate(stages(graph)):
        lines += ["", "@kernel", *_function(f"stage{number}", graph, targets, stage)]
    names = "".join(f"stage{number}, " for number in range(len(stages(graph))))
    return "\n".join([*lines, "", f"stages = ({names})", ""])


def _value(graph: Graph, i: int) -> str:
    op, args, boolean, uniform = graph.nodes[i]
    if op == "input":
        value = f"raw.load_{graph.inputs[args[0]].dtype}(p{args[0]}, {0 if uniform else 'i'})"
        return value if boolean else f"real({value})"
    if op == "scalar":
        return f"real(raw.load_float64(scalars, {args[0]}))"
    if op in _REDUCERS:
        columns = reductions(graph)
        return f"real(raw.load_float64(reduced, row * {len(columns)} + {columns.index(i)}))"
    names = [f"v{arg}" for arg in args]
    if op in _TEMPLATES:
        return _TEMPLATES[op].format(*names)
    return f"real(math.{op}({', '.join(names)}))"


def _function(name: str, graph: Graph, targets: tuple[int, ...], stage: Stage) -> list[str]:
    nodes = graph.nodes
    slots = {nodes[i].args[0] for i in stage.nodes if nodes[i].op == "input"}
    before = [f"v{i} = {_value(graph, i)}" for i in stage.nodes if nodes[i].uniform]
    loop = [f"v{i} = {_value(graph, i)}" for i in stage.nodes if not nodes[i].uniform]
    after = []
    for column, i in enumerate(stage.reductions):
        start, combine = _REDUCERS[nodes[i].op]
        before.append(f"r{i} = {start}")
        loop.append(f"r{i} = " + combine.format(f"r{i}", f"v{nodes[i].args[0]}"))
        after.append(f"raw.store_float64(parts, piece * {len(stage.reductions)} + {column}, r{i})")
    if not stage.reductions:
        slots.update(targets)
        for (node, dtype), slot in zip(graph.outputs, targets, strict=True):
            if nodes[node].uniform:
                after += ["if first == 0:", f"    raw.store_{dtype}(p{slot}, 0, v{node})"]
            else:
                loop.append(f"raw.store_{dtype}(p{slot}, i, v{node})")
    body = [
        "row = raw.load_int64(pieces, 3 * piece)",
        "first = raw.load_int64(pieces, 3 * piece + 1)",
        "end = raw.load_int64(pieces, 3 * piece + 2)",
        *(f"p{slot} = raw.load_int64(table, {slot} * rows + row)" for slot in sorted(slots)),
        *before,
        *(["for i in range(first, end):", *(f"    {line}" for line in loop)] if loop else []),
        *after,
    ]
    return [
        f"def {name}(table, rows, pieces, scalars, reduced, parts, start, stop):",
        "    zero, one = real(0), real(1)",
        "    for piece in range(start, stop):",
        *(f"        {line}" for line in body),
    ]

"""The kinds of statement in a random program. Each picks operands that suit it.

A new primitive, operation or rewrite joins the random programs by a function here.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from portarr.plugin import FLOATING, HALF
from portarr_conformance.random_programs.draft import Draft, Kind, Unusable
from portarr_conformance.random_programs.source import Value

K = TypeVar("K", bound=Kind)
KINDS: dict[Kind, float] = {}


def kind(weight: float) -> Callable[[K], K]:
    """List a function that adds statements to a draft. It is chosen in proportion to `weight`."""

    def listed(write: K) -> K:
        KINDS[write] = weight
        return write

    return listed


def with_length(x: Value, axis: int, length: int) -> tuple[int, ...]:
    return (*x.shape[:axis], length, *x.shape[axis + 1 :])


# Elementwise


@kind(12)
def arithmetic(draft: Draft) -> None:
    x = draft.floating()
    y = draft.choice([draft.beside(x.shape, x.dtype)] * 5 + [draft.choice([0.5, -2.0, 3.0])])
    symbol = draft.choice("++--***/")
    if symbol == "/":
        draft.add(f"{x} / {draft.positive(y) if isinstance(y, Value) else y}")
    else:
        draft.add(f"{x} {symbol} {y}" if draft.chance(0.6) else f"{y} {symbol} {x}")


@kind(2)
def outer(draft: Draft) -> None:
    x = draft.floating(1, 3)
    y = draft.array((draft.size(),), x.dtype)
    draft.limit((*x.shape, *y.shape))
    draft.add(f"{x}[..., None] {draft.choice('+*')} {y}")


@kind(1.5)
def pairwise(draft: Draft) -> None:
    """A function of the distances between two sets of points, often reduced along one of them."""
    width, dtype = draft.between(2, 3), draft.floating().dtype
    counts = [draft.size() for _ in range(2)]
    if draft.chance(0.7):  # so many pairs that they are computed again and not stored
        counts = [draft.choice([128, 129, 144]) for _ in range(2)]
        draft.allow((*counts, width))
    x, y = (draft.array((count, width), dtype) for count in counts)
    draft.limit((*counts, width))
    apart = draft.add(f"{x}[:, None] - {y}")
    near = draft.add(f"1 / (1 + xp.sum({apart} * {apart}, axis=-1, keepdims=True))")
    if draft.chance(0.5):
        draft.add(f"xp.mean({near} * {apart}, axis={draft.between(0, 1)})")
    elif draft.chance(0.5):
        draft.choice([sliced, joined, winners, looped, branched])(draft)


@kind(6)
def function_of_one(draft: Draft) -> None:
    x, form = draft.floating(), draft.between(0, 9)
    if form < 4:
        name = draft.choice(["tanh", "tanh", "exp", "abs", "negative", "square", "expm1"])
    elif form < 6:
        name = draft.choice(["sin", "cos", "atan", "sinh", "cosh", "asinh"])
    elif form < 7:
        name = draft.choice(["floor", "ceil", "trunc", "round", "sign"])
    elif form < 9:
        name = draft.choice(["sqrt", "sqrt", "log", "log1p", "log2", "log10", "reciprocal"])
        x = draft.positive(x)
    elif (name := draft.choice(["asin", "acos", "atanh", "tan", "acosh"])) == "acosh":
        x = draft.add(f"{x} * {x} + 1.5")
    else:
        x = draft.small(x)
    draft.add(f"xp.{name}({x})")


@kind(4)
def function_of_two(draft: Draft) -> None:
    x = draft.floating()
    y, name = draft.beside(x.shape, x.dtype), draft.choice(_OF_TWO)
    if name in ("remainder", "floor_divide", "atan2", "copysign"):
        y = draft.positive(y)
        y = draft.add(f"-{y}") if draft.chance(0.3) and name != "atan2" else y
    draft.add(f"xp.{name}({draft.positive(x) if name in ('pow', 'nextafter') else x}, {y})")


_OF_TWO = [
    *["maximum", "minimum"] * 3,
    *("logaddexp", "hypot", "atan2", "copysign", "remainder", "floor_divide", "pow", "nextafter"),
]


_POWERS = [0, 1, 2, 2, 3, 4, 5, 0.5, -0.5, -1, -2, -3, 1.5, -1.5, 0.7, None]


@kind(2)
def power_or_clip(draft: Draft) -> None:
    x, power = draft.floating(), draft.choice(_POWERS)
    if power is None:
        draft.add(f"xp.clip({x}, -0.5, 1.0)")
    else:
        draft.add(f"{x if power in range(5) else draft.positive(x)} ** {power}")


@kind(3)
def activation(draft: Draft) -> None:
    names = "relu relu gelu sigmoid log_sigmoid silu softplus mish hardswish erf leaky_relu elu"
    name = draft.choice([*names.split(), "stop_gradient"])
    draft.add(f"pa.{name}({draft.floating()}{', True' * (name == 'gelu' and draft.chance(0.5))})")


@kind(1.5)
def special_function(draft: Draft) -> None:
    x, form = draft.floating(), draft.between(0, 3)
    if form == 0:
        name = draft.choice(["erfc", "erfcx", "ndtr", "log_ndtr", "i0", "i0e", "i1", "i1e"])
        draft.add(f"pa.special.{name}({x})")
    elif form == 1 and draft.chance(0.2):
        draft.add(f"pa.special.gammaincc({draft.choice([0.5, 3.0, 9.0])}, {draft.positive(x)})")
    elif form == 1:
        name = draft.choice(["gammaln", "gamma", "digamma", "entr"])
        draft.add(f"pa.special.{name}({draft.positive(x)})")
    elif form == 2:
        name = draft.choice(["erfinv", "erfcinv", "ndtri", "logit"])
        draft.add(f"pa.special.{name}({draft.small(x)} / 2 + 0.5)")
    else:
        name = draft.choice(["betaln", "beta", "xlogy", "xlog1py", "rel_entr"])
        y = draft.positive(draft.beside(x.shape, x.dtype)) if draft.chance(0.7) else 2.5
        draft.add(f"pa.special.{name}({draft.positive(x)}, {y})")


def mask(draft: Draft, shape: tuple[int, ...]) -> Value:
    """Booleans that broadcast to that shape."""
    if draft.chance(0.35):
        return draft.beside(shape, "bool")
    if draft.chance(0.3) and shape:
        return draft.add(f"xp.arange({shape[-1]}, dtype=xp.int32) % 3 == 0")
    x = draft.beside(shape, draft.floating().dtype)
    y = draft.choice([draft.beside(shape, x.dtype), 0.25])
    return draft.add(f"{x} {draft.choice(['<', '<=', '>', '>=', '==', '!='])} {y}")


@kind(4)
def where(draft: Draft) -> None:
    x = draft.floating()
    other = draft.choice([draft.beside(x.shape, x.dtype)] * 2 + [0.0])
    draft.add(f"xp.where({mask(draft, x.shape)}, {x}, {other})")


@kind(2)
def winners(draft: Draft) -> None:
    """A value compared with a copy of itself, which fails if it is computed in two ways."""
    x = draft.floating(1)
    if draft.chance(0.5):  # which a compiler may round in two ways
        x = draft.add(
            "{} * {} + {} * {}".format(x, *(draft.beside(x.shape, x.dtype) for _ in "bcd"))
        )
    best = f"xp.{draft.choice(['max', 'min'])}({x}, axis={draft.axis(x)}, keepdims=True)"
    draft.add(draft.choice([f"xp.where({x} == {best}, {x}, -3.0)", best]))


@kind(1)
def logic(draft: Draft) -> None:
    a = mask(draft, draft.floating().shape)
    name = draft.choice(["and", "or", "xor", "not"])
    draft.add(f"xp.logical_{name}({a}{f', {mask(draft, a.shape)}' if name != 'not' else ''})")


@kind(2)
def integers(draft: Draft) -> None:
    x = draft.existing(lambda x: "int" in x.dtype)
    dtype = draft.choice([name for name in ("int32", "int8", "uint8") if name in draft.dtypes])
    if draft.chance(0.3):
        x = draft.add(f"xp.astype({draft.floating()}, xp.int32)")
    x = x or draft.fresh(draft.floating().shape, dtype)
    y, symbol = (
        draft.beside(x.shape, x.dtype),
        draft.choice(["+", "-", "*", "&", "|", "^", "<<", ">>", "//", "%", "**", "~"]),
    )
    right = {"<<": f"({y} & 7)", ">>": f"({y} & 7)", "//": f"({y} | 1)", "%": f"({y} | 1)"}
    right["**"] = f"({y} & 3)"
    draft.add(f"~{x}" if symbol == "~" else f"{x} {symbol} {right.get(symbol, y)}")


@kind(3)
def cast(draft: Draft) -> None:
    x = draft.existing(lambda x: x.dtype not in FLOATING) if draft.chance(0.6) else None
    dtype = draft.floating().dtype if x else draft.floating_dtype()
    x = x or draft.floating()
    dtype = "int32" if draft.chance(0.15) else dtype
    draft.add(f"xp.astype({x}, xp.{dtype})", dtype)


@kind(1)
def constant(draft: Draft) -> None:
    x = draft.floating(1)
    values = [draft.between(-8, 8) / 4 for _ in range(x.shape[-1])]
    made = [f"full({x.shape}, 1.5", f"arange({min(x.shape[-1], 250)}", f"asarray({values}"]
    draft.add(f"xp.{draft.choice(made[: 2 + (len(values) < 9)])}, dtype=xp.{x.dtype})", x.dtype)


@kind(0.5)
def draw(draft: Draft) -> None:
    x, key = draft.floating(1), draft.input((2,), "int32", (0, 1000))
    forms = [f"pa.dropout({x}, 0.5, {key})", f"pa.random.bernoulli({key}, {x.shape})"]
    draft.add(draft.choice(forms))


# Views and copies


@kind(4)
def transposed(draft: Draft) -> None:
    x = draft.floating(2)
    draft.add(f"xp.permute_dims({x}, {(*draft.random.sample(range(x.ndim), x.ndim),)})")


@kind(3)
def reshaped(draft: Draft) -> None:
    x, shape = draft.floating(1), []
    rest = math.prod(x.shape)
    for _ in range(draft.between(0, 2)):
        shape.append(draft.choice([n for n in range(1, 66) if not rest % n]))
        rest //= shape[-1]
    draft.add(f"xp.reshape({x}, {(*draft.random.sample([*shape, rest], len(shape) + 1),)})")


@kind(2)
def broadcast(draft: Draft) -> None:
    x = draft.floating(0, 3)
    shape = [draft.size() if n == 1 else n for n in (1,) * draft.between(0, 1) + x.shape]
    draft.limit(shape)
    draft.add(f"xp.broadcast_to({x}, {(*shape,)})")


def _key(draft: Draft, x: Value) -> tuple[str, tuple[int, ...]]:
    """Slices of `x` as text, and the shape that they leave."""
    spans = [range(n) for n in x.shape]
    for axis in {draft.axis(x), draft.axis(x)}:
        start = draft.choice([0, 1, draft.between(0, x.shape[axis])]) % x.shape[axis]
        stop = draft.choice([x.shape[axis], draft.between(start + 1, x.shape[axis])])
        spans[axis] = range(start, stop, draft.choice([1, 1, 2, 3]))
    return ", ".join(f"{s.start}:{s.stop}:{s.step}" for s in spans), (*map(len, spans),)


@kind(4)
def sliced(draft: Draft) -> None:
    x = draft.floating(1)
    forms = [f"{x}[{_key(draft, x)[0]}]"] * 3 + [f"xp.flip({x}, axis={draft.axis(x)})"] * 2
    draft.add(draft.choice([*forms, f"{x}[{draft.random.randrange(x.shape[0])}, ...]"]))


@kind(2)
def written(draft: Draft) -> None:
    x = draft.floating(1)
    key, shape = _key(draft, x)
    values = draft.beside(shape, x.dtype)
    draft.assign(f"{{0}} = xp.asarray({x}, copy=True); {{0}}[{key}] = {values}", [None])


@kind(3)
def joined(draft: Draft) -> None:
    x = draft.floating(1)
    axis, form = draft.axis(x), draft.choice(["concat", "concat", "stack"])
    length = draft.choice([x.shape[axis], draft.size()]) if form == "concat" else x.shape[axis]
    pair = draft.random.sample([x, draft.array(with_length(x, axis, length), x.dtype)], 2)
    draft.add(f"xp.{form}([{pair[0]}, {pair[1]}], axis={axis})")


@kind(2)
def padded(draft: Draft) -> None:
    x = draft.floating(1)
    widths = [(draft.choice([0, 0, 1, 3]), draft.choice([0, 0, 2])) for _ in x.shape]
    mode = draft.choice(["constant", "reflect", "edge", "wrap"])
    draft.add(f"pa.pad({x}, {widths}, mode={mode!r})")


# Reductions


@kind(11)
def reduced(draft: Draft) -> None:
    x = draft.floating(1)
    name = draft.choice(["sum", "mean", "max", "min"] * 4 + ["var", "std", "prod", "logsumexp"])
    axes = (*sorted({draft.axis(x) for _ in range(draft.choice([1, 1, 1, 2, 4]))}),)
    x, keepdims = draft.small(x) if name == "prod" else x, draft.chance(0.65)
    module = "pa" if name == "logsumexp" else "xp"
    y = draft.add(f"{module}.{name}({x}, axis={axes}, keepdims={keepdims})")
    if keepdims and draft.chance(0.5):
        draft.add(f"{x} {draft.choice('-*')} {y}")


@kind(1)
def counted(draft: Draft) -> None:
    x = draft.existing(lambda x: x.dtype not in FLOATING and x.ndim)
    x = x or mask(draft, draft.floating(1).shape)
    if not x.ndim:
        raise Unusable
    if x.dtype == "bool":
        draft.add(f"xp.{draft.choice(['any', 'all'])}({x}, axis={draft.axis(x)})")
    else:
        forms = [f"max({x}", f"min({x}", f"sum({x}, dtype=xp.int32"]
        draft.add(f"xp.{draft.choice(forms)}, axis={draft.axis(x)})")


@kind(3)
def ordered(draft: Draft) -> None:
    x = draft.floating(1)
    axis, name = draft.axis(x), draft.choice(["argmax", "argmin", "argsort", "sort", "top_k"])
    if name == "top_k":
        call = f"pa.top_k({x}, {draft.between(1, min(x.shape[axis], 9))}, axis={axis})"
        draft.add(draft.choice([f"{call}[0]", f"xp.astype({call}[1], xp.int32)"]))
    else:
        call = f"xp.{name}({x}, axis={axis})"
        draft.add(call if name == "sort" else f"xp.astype({call}, xp.int32)")


@kind(1.5)
def running(draft: Draft) -> None:
    x, name = draft.floating(1), draft.choice(["sum", "sum", "prod"])
    x = draft.small(x) if name == "prod" else x
    draft.add(f"xp.cumulative_{name}({x}, axis={draft.axis(x)})")


@kind(1.5)
def scanned_in_pairs(draft: Draft) -> None:
    x = draft.floating(1)
    forms = [f"cumulative_{name}({x}" for name in ("max", "min", "logsumexp")]
    # Each of a long sum's many steps would round, by more in all than one statement may.
    terms = f"xp.astype({x}, xp.float32)" if x.dtype in HALF and max(x.shape) > 16 else x
    forms.append(f"associative_scan(lambda a, b: a + b, {terms}, reverse={draft.chance(0.5)}")
    scan = f"pa.{draft.choice(forms)}, axis={draft.axis(x)})"
    draft.add(scan if terms is x else f"xp.astype({scan}, xp.{x.dtype})")


@kind(1.5)
def interpolated(draft: Draft) -> None:
    x, form = draft.floating(1), draft.between(0, 2)
    if form == 0:
        q = draft.choice([0, 0.3, 0.5, 1, draft.input((), x.dtype, (0.0, 1.0))])
        draft.add(f"pa.quantile({x}, {q}, {draft.axis(x)})")
    elif form == 1:
        steps, ys = (draft.array((4,), x.dtype) for _ in range(2))
        xs = draft.add(f"xp.cumulative_sum({draft.positive(steps)}, axis=0) - 2.125")
        draft.add(f"pa.interp({x}, {xs}, {ys})")
    else:
        x = draft.floating(4, 4)
        grid = draft.array((x.shape[0], 2, 3, 2), x.dtype)
        padding = draft.choice(["zeros", "border", "reflection"])
        draft.add(f"pa.grid_sample({x}, {grid}, padding={padding!r})")


@kind(1.5)
def placed(draft: Draft) -> None:
    x, form = draft.floating(1), draft.between(0, 2)
    if form == 0:
        weights, length = draft.floating(1, 1), draft.size()
        draft.add(f"pa.bincount({draft.index(length, weights.shape)}, {weights}, length={length})")
        return
    size = draft.between(1, x.shape[axis := draft.axis(x)])
    start = draft.index(x.shape[axis] - size + 1, ())
    if form == 1:
        draft.add(f"pa.dynamic_slice({x}, {start}, {size}, axis={axis})")
    else:
        values = draft.array(with_length(x, axis, size), x.dtype)
        draft.add(f"pa.dynamic_update_slice({x}, {values}, {start}, axis={axis})")


@kind(5)
def normalised(draft: Draft) -> None:
    x = draft.floating(1)
    name = draft.choice(["softmax", "log_softmax", "layer_norm", "rms_norm"])
    if "softmax" in name:
        draft.add(f"pa.{name}({x}, {draft.axis(x)})")
        return
    count = draft.between(0, 1 + (name == "layer_norm"))
    vectors = "".join(f", {draft.array(x.shape[-1:], x.dtype)}" for _ in range(count))
    draft.add(f"pa.{name}({x}{vectors}, eps=0.0625)")


# Gathers and scatters


@kind(7)
def gathered(draft: Draft) -> None:
    x, form = draft.floating(1), draft.between(0, 5)
    axis, count = draft.axis(x), draft.size()
    draft.limit(with_length(x, axis, count))
    if form == 0:
        index = draft.index(x.shape[axis], with_length(x, axis, count))
        draft.add(f"xp.take_along_axis({x}, {index}, axis={axis})")
    elif form < 3 and x.ndim == 2:
        shape = (count, *[draft.size(4)] * (form - 1))
        draft.add(f"pa.embedding({x}, {draft.index(x.shape[0], shape)})")
    else:
        draft.add(f"xp.take({x}, {draft.index(x.shape[axis], (count,))}, axis={axis})")


@kind(7)
def scattered(draft: Draft) -> None:
    values, inplace = draft.floating(1), draft.chance(0.15)
    if draft.chance(0.1):
        values = draft.existing(lambda x: x.dtype == "int32" and x.ndim) or values
    elif draft.chance(0.1):
        steps = f"xp.arange({values.shape[-1]}, dtype=xp.int32) & 3"
        values = draft.add(f"{values} * xp.astype({steps}, xp.{values.dtype})")
    elif draft.chance(0.4):  # computed just here, and so in the kernel that scatters
        draft.choice([arithmetic, function_of_one, where, where, cast, gathered])(draft)
        values = draft.floating(1)
    axis, dtype = draft.axis(values), values.dtype
    count = values.shape[axis]
    shape = with_length(values, axis, draft.choice([count, draft.size()]))
    if draft.chance(0.15):
        count = draft.size()
        draft.limit(with_length(values, axis, count))
        values = draft.beside(with_length(values, axis, draft.choice([1, count])), dtype)
    x = draft.input(shape, dtype, (-2.0, 2.0)) if inplace else draft.array(shape, dtype)
    index, how = (
        draft.index(shape[axis], (count,)),
        draft.choice(["set", "set", "set", "sum", "sum", "max", "min"]),
    )
    options = f"axis={axis}, reduce={how!r}" + ", inplace=True" * (inplace and not draft.depth)
    draft.add(f"pa.scatter({x}, {index}, {values}, {options})")


# Products


@kind(6)
def product(draft: Draft) -> None:
    x, columns = draft.floating(2), draft.size()
    depth, form = x.shape[-1], draft.between(0, 5)
    draft.limit((*x.shape[:-1], columns))
    batch = x.shape[:-2] if draft.chance(0.5) and form != 2 else ()
    w = draft.array((*batch, *[(depth, columns), (columns, depth)][form in (2, 3)]), x.dtype)
    if form == 2:
        draft.add(f"pa.linear({x}, {w}, {draft.array((columns,), x.dtype)})")
    elif form == 3:
        c = draft.beside((*x.shape[:-1], columns), x.dtype)
        draft.add(f"pa.batched_matmul({x}, {w}, {c}, transpose_b=True, alpha=0.5, beta=2)")
    elif form == 4:
        draft.add(f"pa.einsum('...ij,...jk->...{draft.choice(['ik', 'ki', 'k'])}', {x}, {w})")
    else:
        draft.add(f"pa.matmul({x}, {w})" if form else f"{x} @ {w}")


@kind(1.5)
def quantised(draft: Draft) -> None:
    """A product with weights of 8 or 4 bits, which are scaled by groups."""
    if "uint8" not in draft.dtypes:
        raise Unusable
    groups, length, form = draft.between(1, 3), draft.choice([6, 16, 32]), draft.between(0, 3)
    depth = groups * length
    columns = 1024 // depth + draft.between(1, 20)
    x = draft.array((draft.choice([1, 2, draft.size(33)]), depth), draft.floating().dtype)
    if draft.chance(0.25):  # with the columns side by side in memory
        q, scales = (
            draft.input((depth, columns), "uint8", (0, 255)),
            draft.array((columns,), x.dtype),
        )
        draft.add(f"{x} @ (xp.astype({q}, xp.{x.dtype}) / 256 * {scales})", x.dtype)
        return
    q = draft.input((columns, groups, length // 2 if form else length), "uint8", (0, 255))
    whole = [
        f"{q} >> 4",
        f"xp.concat([{q} & 15, {q} >> 4], axis={draft.between(0, 2)})",
        f"xp.stack([{q} % 16, {q} // 16], axis=-1)",
        f"({q}[..., None] >> xp.asarray([0, 4], dtype=xp.uint8)) & 15",
    ][form]
    w = f"xp.astype(xp.reshape({whole}, {(columns, groups, length)}), xp.{x.dtype})"
    w = f"xp.reshape(({w} - 8) / 8 * {draft.array((columns, groups, 1), x.dtype)}, (-1, {depth}))"
    products = [f"pa.linear({x}, {w})", f"{w} @ {x}.mT", f"{x} @ xp.reshape({w}, ({depth}, -1))"]
    draft.add(draft.choice(products), x.dtype)


@kind(1)
def attended(draft: Draft) -> None:
    q, length = draft.floating(3), draft.size()
    draft.limit((*q.shape[:-1], length))
    k, v = (draft.array(with_length(q, q.ndim - 2, length), q.dtype) for _ in range(2))
    hidden = draft.choice([None, "bool", q.dtype])
    given = hidden and draft.array((q.shape[-2], length), hidden)
    draft.add(f"pa.attention({q}, {k}, {v}, mask={given}, causal={draft.chance(0.5)})")


@kind(1.5)
def loss(draft: Draft) -> None:
    x, form = draft.floating(2, 2), draft.between(0, 4)
    options = f"reduction={draft.choice(['mean', 'sum', 'none'])!r}"
    if form < 2:
        target = draft.add(f"pa.sigmoid({draft.array(x.shape, x.dtype)})")
    else:
        target = draft.index(x.shape[1], x.shape[:1])
        options += ", label_smoothing=0.25, ignore_index=0" * (form == 2 and not draft.depth)
    draft.add(f"pa.{'binary_' * (not form)}cross_entropy({x}, {target}, {options})")


# Windows


def _image(draft: Draft) -> Value:
    return draft.floating(rank := draft.choice([3, 4]), rank)


@kind(2)
def pooled(draft: Draft) -> None:
    x, name = _image(draft), draft.choice(["max", "avg", "lp", "adaptive_max", "adaptive_avg"])
    window = tuple(draft.between(1, min(n, draft.choice([3, 3, 9]))) for n in x.shape[2:])
    options = "" if "adaptive" in name else f", stride={draft.between(1, 2)}"
    if name in ("max", "avg"):
        options += f", padding={draft.between(0, min(window) // 2)}, ceil_mode={draft.chance(0.3)}"
    x = draft.positive(x) if name == "lp" else x
    y = draft.add(f"pa.{name}_pool({x}, {window}{options})")
    if draft.chance(0.25):
        draft.add(f"pa.{name}_pool_grad({draft.array(y.shape, x.dtype)}, {x}, {window}{options})")


@kind(2)
def convolved(draft: Draft) -> None:
    x, transpose = _image(draft), draft.chance(0.25)
    groups = draft.choice([n for n in (1, 1, 2, x.shape[1]) if not x.shape[1] % n])
    window, out = [draft.between(1, min(n, 3)) for n in x.shape[2:]], draft.size(17)
    channels = (x.shape[1], out) if transpose else (out * groups, x.shape[1] // groups)
    draft.limit((x.shape[0], out * groups, *x.shape[2:]))
    w, padding = (
        draft.array((*channels, *window), x.dtype),
        draft.between(0, (min(window) - 1) // 2),
    )
    options = f"stride={draft.between(1, 2)}, padding={padding}, groups={groups}"
    bias = draft.array((out * groups,), x.dtype) if draft.chance(0.5) else None
    y = draft.add(f"pa.conv{'_transpose' * transpose}({x}, {w}, {bias}, {options})")
    if not transpose and draft.chance(0.2):
        dy = draft.array(y.shape, x.dtype)
        draft.assign(f"{{0}}, {{1}} = pa.conv_grad({dy}, {x}, {w}, {options})", [None, None])


@kind(0.7)
def resized(draft: Draft) -> None:
    x, mode = _image(draft), draft.choice(["nearest", "linear"])
    # torch finds the nearest element in float32, which is exact for these ratios.
    size = [draft.choice([n, 2 * n, n // 2 if n % 2 == 0 else n]) for n in x.shape[2:]]
    size = size if mode == "nearest" else [draft.size(33) for _ in size]
    draft.limit((*x.shape[:2], *size))
    draft.add(f"pa.resize({x}, {size}, mode={mode!r})")


@kind(1.2)
def normalised_by_channel(draft: Draft) -> None:
    x, form = draft.floating(2), draft.between(0, 2)
    weight, bias, mean = (draft.array(x.shape[1:2], x.dtype) for _ in range(3))
    rest = f"{weight}, {bias}, eps=0.0625)"
    if form == 0:
        groups = draft.choice([n for n in (1, 2, 3, x.shape[1]) if not x.shape[1] % n])
        draft.add(f"pa.group_norm({x}, {groups}, {rest}")
    elif form == 1:
        draft.add(f"pa.batch_norm({x}, {mean}, {draft.positive(weight)}, {rest}")
    elif math.prod(x.shape) > x.shape[1]:
        call = f"pa.batch_norm_train({x}, {mean}, {draft.positive(weight)}, {rest}"
        draft.assign("{0}, {1}, {2} = " + call, [None] * 3)


# Linear algebra, by functions whose results do not depend on signs or orders that are arbitrary

_FACTORISED = [
    "xp.linalg.solve({a}, {x})",
    "xp.linalg.solve(xp.flip({a}, axis=0), xp.stack([{x}, {a}]))",
    "xp.linalg.det(xp.roll({a}, 1, axis=0))",
    "pa.scan(lambda c, _: (c * xp.linalg.eigh({a})[1] ** 2, c), {x}, {x}, reverse=False)[0]",
    "xp.linalg.cholesky({a})",
    "xp.linalg.slogdet({a})[1]",
    "xp.linalg.det({a})",
    "xp.linalg.eigvalsh({a})",
    "xp.linalg.eigh({a})[1] ** 2",
    "xp.linalg.svdvals({a})",
    "xp.linalg.svd({a}, full_matrices=False)[0] ** 2",
    "xp.linalg.qr({a})[1] ** 2",
    "xp.linalg.pinv({a})",
    "xp.sum(xp.real(xp.linalg.eig({a})[0]) ** 2)",
    "pa.linalg.solve_triangular({a}, {x}, transpose=True)",
    "pa.linalg.cho_solve(pa.linalg.cholesky({a}, check=False), {x})",
    "pa.linalg.lu({a} + {x} / 8)[2]",
    "pa.linalg.lstsq({a}[:, 1:], {x})",
    "pa.linalg.expm({x} - {a})",
    "pa.linalg.eigh_apply(xp.log, {a})",
]


@kind(1)
def factorised(draft: Draft) -> None:
    dtype, n = draft.floating().dtype, draft.between(2, 4)
    if dtype in HALF:
        raise Unusable
    x = draft.small(draft.array((n, n), dtype))
    diagonal = [[(1.0 + 2 * i) * (i == j) for j in range(n)] for i in range(n)]
    a = draft.add(f"({x} + {x}.mT) / {4 * n} + xp.asarray({diagonal}, dtype=xp.{dtype})")
    text = draft.choice(_FACTORISED)
    if "eig(" in text and dtype == "float64" and "complex128" not in draft.dtypes:
        raise Unusable
    draft.add(text.format(a=a, x=x))


_OF_COMPLEX = [
    *("{z} * {w}", "{z} * xp.conj({w})", "{w} - {z} * (0.5 - 2j)", "{z} / ({w} + 3)", "{z} ** 2"),
    *("xp.exp({z} / 4)", "xp.log({w} + 3) + {z}", "xp.sqrt({w} + 3) * {z}", "xp.sin({w}) * {z}"),
    *("xp.sign({w} + 3) * {z}", "xp.where({mask}, {z}, {w})", "xp.flip({z}, axis={axis})"),
    *("xp.concat([{w}, {z}])[::2]", "xp.reshape(xp.flip({z}, axis=0), {w}.shape)"),
    *("{w} - xp.sum({z}, axis={axis}, keepdims=True) / 8", "xp.cumulative_sum({z}, axis={axis})"),
    "{z} @ ({w}[..., None, :] * {w}[..., None])[(0,) * ({w}.ndim - 1)]",
    "pa.scan(lambda c, z: (c * 0.5j + z, c), {w}[0], {z}, reverse=False)[1]",
    *["xp.fft.fft({z}, axis={axis}, norm='ortho')", "xp.fft.ifft({z}, axis={axis})"] * 2,
]
"""Each keeps the shape. `w` has parts of less than 1."""


@kind(2.5)
def complex_valued(draft: Draft) -> None:
    """A real result of a few steps on complex arrays."""
    x = draft.floating(1)
    if {"float32": "complex64", "float64": "complex128"}.get(x.dtype) not in draft.dtypes:
        raise Unusable
    draft.limit((x.shape[-1], *x.shape), 20)
    a, b = draft.small(x), draft.small(draft.array(x.shape, x.dtype))
    z, w = f"{x} + 1j * {b}", f"({b} - 1j * {a})"
    for text in draft.random.choices(_OF_COMPLEX, k=draft.between(1, 3)):
        chosen = mask(draft, x.shape) if "mask" in text else None
        z = text.format(z=f"({z})", w=w, axis=draft.axis(x), mask=chosen)
    along = f"axis={(axis := draft.axis(x))}"
    real = f"xp.fft.irfft({z}, n={x.shape[axis]}, {along})"
    spectrum = f"xp.real(xp.fft.rfft(xp.imag({z}), {along}, norm='forward'))"
    forms = [f"xp.real({z})", f"xp.imag({z})", f"xp.abs({z} + 0.3j)", real, spectrum]
    draft.add(draft.choice(forms), x.dtype)


# Optimiser steps

_RULES = [
    "SGD(0.5)",
    "Adam(0.5, eps=0.25)",
    "WeightDecay(0.25)",
    "ClipNorm(1.5)",
    "ClipGlobalNorm(1.5)",
]


@kind(2.5)
def stepped(draft: Draft) -> None:
    xs = [*dict.fromkeys(draft.floating() for _ in range(draft.between(1, 2)))]
    xs += [draft.fresh(draft.shape(draft.between(0, 2)), xs[0].dtype) for _ in range(2)]
    grads = ", ".join(str(draft.positive(draft.array(x.shape, x.dtype))) for x in xs)
    rules = (f"pa.optim.{rule}" for rule in draft.random.sample(_RULES, draft.between(1, 3)))
    params = f"[{', '.join(map(str, xs))}]"
    state = f"pa.optim.setup(pa.optim.chain({', '.join(rules)}), {params}, ties=False)"
    results = ", ".join(f"{{{n}}}" for n in range(len(xs)))
    call = f"pa.optim.update({state}, {params}, [{grads}])[1]"
    draft.assign(f"{results} = {call}", [x.dtype for x in xs])


# Loops, branches and batches


def _latest(draft: Draft, like: Value) -> Value:
    return draft.fitted(draft.floating(), like)


@kind(2)
def scanned(draft: Draft) -> None:
    xs = draft.floating(1)
    if xs.shape[0] > (17 if draft.depth else 33):
        raise Unusable
    carry, ys = draft.array(xs.shape[1:], xs.dtype), []

    def ending(own: Value, x: Value) -> str:
        ys.append(draft.floating(0, 3))
        return f"xp.tanh({_latest(draft, own)}), {ys[0]}"

    name, text = draft.function([(carry, ""), (xs, "[0]")], ending)
    call = f"pa.scan({name}, {carry}, {xs}, reverse={draft.chance(0.3)})"
    draft.assign(f"{text}\n{{0}}, {{1}} = {call}", [carry.dtype, ys[0].dtype])


@kind(1)
def looped(draft: Draft) -> None:
    """A loop whose two arrays may change places, or a batch of loops of different lengths."""
    x, turns = draft.floating(), draft.index(4, draft.choice([(), (), (3,)]))
    draft.limit((*turns.shape, *x.shape))
    name, text = draft.function([(x, "")], lambda own: f"xp.tanh({_latest(draft, own)})")
    new = draft.choice([f"{name}(c[1]), c[2]", f"{name}(c[2]), c[1]"])
    functions = f"lambda c: c[0] > 0, lambda c: (c[0] - 1, {new})"
    bound = draft.choice([2, 3, 40, 40])  # the kernels of a long loop are merged
    loop = f"lambda n: pa.while_loop({functions}, (n, {x}, {x}), max_steps={bound})[1]"
    call = f"pa.vmap({loop}, (0,), 0)({turns})" if turns.ndim else f"({loop})({turns})"
    draft.assign(f"{text}\n{{0}} = {call}", [x.dtype])


@kind(1.5)
def branched(draft: Draft) -> None:
    x = draft.floating()
    chosen = draft.add(f"xp.mean({draft.floating()}) > 0.0625")
    (first, a), (second, b) = (
        draft.function([(x, "")], lambda own: str(_latest(draft, own))) for _ in range(2)
    )
    draft.assign(f"{a}\n{b}\n{{0}} = pa.cond({chosen}, {first}, {second}, {x})", [x.dtype])


@kind(2.5)
def mapped(draft: Draft) -> None:
    x = draft.floating(1)
    axis, ys = draft.axis(x), []
    if (count := x.shape[axis]) > 17:
        raise Unusable
    other = draft.choice([draft.array((count,), x.dtype), draft.index(50, (count, draft.size()))])

    def ending(*_: Value) -> str:
        ys.append(draft.floating(0, 3))
        return str(ys[0])

    name, text = draft.function([(x, f"[{':, ' * axis}0]"), (other, "[0]")], ending)
    call = f"pa.vmap({name}, ({axis}, 0), {draft.between(0, ys[0].ndim)})({x}, {other})"
    draft.assign(f"{text}\n{{0}} = {call}", [ys[0].dtype])


@kind(1.5)
def forgotten(draft: Draft) -> None:
    x, ys = draft.floating(), []

    def ending(_: Value) -> str:
        ys.append(draft.floating())
        return str(ys[0])

    name, text = draft.function([(x, "")], ending)
    draft.assign(f"{text}\n{{0}} = pa.remat({name})({x})", [ys[0].dtype])


@kind(0.5)
def called_back(draft: Draft) -> None:
    x = draft.floating()
    draft.add(f"pa.callback(lambda x: -x, pa.stop_gradient({x}), like={x})")

"""Vectors of a fixed number of lanes for numba kernels. Only generated source imports this.

LLVM lowers them to whatever the CPU has. Window loops are too short for its own vectoriser.
Nothing here checks bounds, and a pointer does not keep its array alive.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

_I32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"vector({dtype}, {lanes})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.lanes))


def _emit(build: Callable[..., Any]) -> Any:
    return lambda context, builder, signature, args: build(builder, *args)


def _numbers(values: Any) -> Any:
    values = list(values)
    return ir.VectorType(_I32, len(values))(values)


def _shuffle(b: Any, u: Any, v: Any, order: Any) -> Any:
    return b.shuffle_vector(u, v, _numbers(order))


def _splat(b: Any, x: Any, lanes: int) -> Any:
    one = b.insert_element(ir.VectorType(x.type, 1)(ir.Undefined), x, _I32(0))
    return _shuffle(b, one, one, [0] * lanes)


def _as_vector(b: Any, p: Any, lanes: int) -> Any:
    return b.bitcast(p, ir.VectorType(p.type.pointee, lanes).as_pointer())


def _load(b: Any, p: Any, lanes: int) -> Any:
    return b.load(_as_vector(b, p, lanes), align=1)


def _store(b: Any, p: Any, v: Any) -> None:
    b.store(v, _as_vector(b, p, v.type.count), align=1)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    def code(context: Any, b: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, b, args[0]).data

    return types.CPointer(array.dtype)(array), code


@intrinsic
def at(_: Any, p: Any, offset: Any) -> Any:
    return p(p, types.intp), _emit(lambda b, p, offset: b.gep(p, [offset]))


@intrinsic(prefer_literal=True)
def load(_: Any, p: Any, lanes: Any) -> Any:
    count = lanes.literal_value
    return Vector(p.dtype, count)(p, lanes), _emit(lambda b, p, _: _load(b, p, count))


@intrinsic
def store(_: Any, p: Any, v: Any) -> Any:
    return types.void(p, v), _emit(_store)


@intrinsic
def prefetch(_: Any, p: Any) -> Any:
    """Start to bring a line into the cache. Any address is safe."""

    def build(b: Any, p: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        hint = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(hint, [b.bitcast(p, cgutils.voidptr_t), _I32(0), _I32(3), _I32(1)])

    return types.void(p), _emit(build)


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    n = lanes.literal_value
    return Vector(value, n)(value, lanes), _emit(lambda b, x, _: _splat(b, x, n))


@intrinsic
def add(_: Any, u: Any, v: Any) -> Any:
    floating = isinstance(u.dtype, types.Float)
    return u(u, v), _emit(lambda b, u, v: (b.fadd if floating else b.add)(u, v))


@intrinsic
def divide(_: Any, u: Any, v: Any) -> Any:
    return u(u, v), _emit(lambda b, u, v: b.fdiv(u, v))


@intrinsic
def multiply_add(_: Any, u: Any, v: Any, total: Any) -> Any:
    def build(b: Any, x: Any, y: Any, z: Any) -> Any:
        if not isinstance(u.dtype, types.Float):
            return b.add(b.mul(x, y), z)
        kind, name = ir.FunctionType(x.type, [x.type] * 3), f"v{u.lanes}f{u.dtype.bitwidth}"
        fused = cgutils.get_or_insert_function(b.module, kind, f"llvm.fmuladd.{name}")
        return b.call(fused, [x, y, z])

    return u(u, v, total), _emit(build)


@intrinsic
def beats(_: Any, new: Any, best: Any) -> Any:
    """The lanes in which `new` is the greater, or NaN."""

    def build(b: Any, u: Any, v: Any) -> Any:
        if isinstance(new.dtype, types.Float):
            return b.or_(b.fcmp_ordered(">", u, v), b.fcmp_unordered("uno", u, u))
        return (b.icmp_signed if new.dtype.signed else b.icmp_unsigned)(">", u, v)

    return Vector(types.boolean, new.lanes)(new, best), _emit(build)


@intrinsic
def equal(_: Any, u: Any, v: Any) -> Any:
    """The lanes in which two vectors of integers agree."""
    return Vector(types.boolean, u.lanes)(u, v), _emit(lambda b, u, v: b.icmp_signed("==", u, v))


@intrinsic
def where(_: Any, mask: Any, u: Any, v: Any) -> Any:
    return u(mask, u, v), _emit(lambda b, mask, u, v: b.select(mask, u, v))


@intrinsic(prefer_literal=True)
def within(_: Any, low: Any, high: Any, lanes: Any) -> Any:
    """The lanes from `low` up to `high`."""
    n = lanes.literal_value

    def build(b: Any, low: Any, high: Any, _: Any) -> Any:
        lane = _numbers(range(n))
        above = b.icmp_signed(">=", lane, _splat(b, low, n))
        return b.and_(above, b.icmp_signed("<", lane, _splat(b, high, n)))

    return Vector(types.boolean, n)(types.int32, types.int32, lanes), _emit(build)


def _joined(b: Any, parts: list[Any]) -> Any:
    """Vectors end to end. LLVM takes a vector apart unless its length is a power of two."""
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [_shuffle(b, u, v, range(2 * u.type.count)) for u, v in pairs]
    return parts[0]


@intrinsic(prefer_literal=True)
def pick(_: Any, vectors: Any, start: Any, step: Any) -> Any:
    """A vector of every `step`th element from `start` on, of a tuple of vectors end to end."""
    order = [start.literal_value + lane * step.literal_value for lane in range(vectors.dtype.lanes)]

    def build(b: Any, parts: Any, *_: Any) -> Any:
        wide = _joined(b, cgutils.unpack_tuple(b, parts))
        return _shuffle(b, wide, wide, order)

    return vectors.dtype(vectors, start, step), _emit(build)


@intrinsic
def interleave(_: Any, p: Any, vectors: Any) -> Any:
    """Store the first lane of each of a tuple of vectors, then the second, and so on."""
    count, n = vectors.count, vectors.dtype.lanes
    order = [i * n + lane for lane in range(n) for i in range(count)]

    def build(b: Any, p: Any, parts: Any) -> None:
        wide = _joined(b, cgutils.unpack_tuple(b, parts))
        for i in range(0, len(order), n):
            _store(b, b.gep(p, [_I32(i)]), _shuffle(b, wide, wide, order[i : i + n]))

    return types.void(p, vectors), _emit(build)


def _transposed(b: Any, rows: list[Any]) -> list[Any]:
    """Four vectors, with each 4×4 block of them transposed."""
    n = rows[0].type.count

    def mix(u: Any, v: Any, pattern: tuple[int, ...]) -> Any:
        return _shuffle(b, u, v, (block + i for block in range(0, n, 4) for i in pattern))

    pairs = [
        (mix(rows[0], rows[1], p), mix(rows[2], rows[3], p))
        for p in ((0, n, 1, n + 1), (2, n + 2, 3, n + 3))
    ]
    return [mix(u, v, p) for u, v in pairs for p in ((0, 1, n, n + 1), (2, 3, n + 2, n + 3))]


def _lane_start(b: Any, p: Any, offsets: Any, lane: int) -> Any:
    return b.gep(p, [b.load(b.gep(offsets, [_I32(lane)]))])


@intrinsic(prefer_literal=True)
def gather(_: Any, tile: Any, source: Any, offsets: Any, lanes: Any) -> Any:
    """`tile[lane] = source[offsets[lane]]`."""

    def build(b: Any, tile: Any, source: Any, offsets: Any, _: Any) -> None:
        for lane in range(lanes.literal_value):
            b.store(b.load(_lane_start(b, source, offsets, lane)), b.gep(tile, [_I32(lane)]))

    return types.void(tile, source, offsets, lanes), _emit(build)


@intrinsic(prefer_literal=True)
def scatter(_: Any, tile: Any, target: Any, offsets: Any, lanes: Any) -> Any:
    """The inverse of `gather`. Of lanes with one offset, the first wins."""

    def build(b: Any, tile: Any, target: Any, offsets: Any, _: Any) -> None:
        for lane in reversed(range(lanes.literal_value)):
            b.store(b.load(b.gep(tile, [_I32(lane)])), _lane_start(b, target, offsets, lane))

    return types.void(tile, target, offsets, lanes), _emit(build)


@intrinsic(prefer_literal=True)
def gather4(_: Any, tile: Any, source: Any, offsets: Any, lanes: Any) -> Any:
    """`tile[i * lanes + lane] = source[offsets[lane] + i]` for `i` below 4."""
    n = lanes.literal_value

    def build(b: Any, tile: Any, source: Any, offsets: Any, _: Any) -> None:
        rows = []
        for i in range(4):
            parts = [_load(b, _lane_start(b, source, offsets, j), 4) for j in range(i, n, 4)]
            rows.append(_joined(b, parts))
        for i, v in enumerate(_transposed(b, rows)):
            _store(b, b.gep(tile, [_I32(i * n)]), v)

    return types.void(tile, source, offsets, lanes), _emit(build)


@intrinsic(prefer_literal=True)
def scatter4(_: Any, tile: Any, target: Any, offsets: Any, lanes: Any) -> Any:
    """The inverse of `gather4`. Of lanes with one offset, the first wins."""
    n = lanes.literal_value

    def build(b: Any, tile: Any, target: Any, offsets: Any, _: Any) -> None:
        rows = _transposed(b, [_load(b, b.gep(tile, [_I32(i * n)]), n) for i in range(4)])
        for lane in reversed(range(n)):
            row, block = rows[lane % 4], lane - lane % 4
            part = _shuffle(b, row, row, range(block, block + 4))
            _store(b, _lane_start(b, target, offsets, lane), part)

    return types.void(tile, target, offsets, lanes), _emit(build)


@intrinsic
def aligned(_: Any, p: Any) -> Any:
    """The first address from `p` on that starts a cache line."""

    def build(b: Any, p: Any) -> Any:
        word = ir.IntType(types.intp.bitwidth)
        return b.inttoptr(b.and_(b.add(b.ptrtoint(p, word), word(63)), word(-64)), p.type)

    return p(p), _emit(build)

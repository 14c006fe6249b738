"""Moving an array from one library to another without leaving the GPU."""

from portarr.plugin import DTYPES, Array, Backend

ALIGNMENT = 64
"""The alignment of a `packed` loan, in bytes: what JAX asks of memory that it adopts."""

_DLPACK_CUDA = 2


def on_cuda(x: Array, source: Backend) -> bool:
    """Whether `x` is all in one CUDA device's own memory, and DLPack can carry it."""
    if source.lend is None or not source.concrete(x) or 0 in x.shape:
        return False
    try:
        return x.__dlpack_device__()[0] == _DLPACK_CUDA and source.dtype_name(x) in DTYPES
    except (BufferError, ValueError):  # it is sharded, or DLPack has no name for its device
        return False


def carry(
    x: Array,
    source: Backend,
    target: Backend,
    place: str,
    dtype: str,
    share: bool,
    packed: bool = False,
) -> Array | None:
    """`x` as one of `target`'s arrays: a copy, or with `share` the same memory or else None.

    `packed` is for a target that adopts only C-contiguous, aligned memory.
    """
    assert source.lend is not None
    with source.lend(x, packed) as lent:
        # The target names its stream here, and the source makes that stream wait for `lent`.
        view = target.xp.from_dlpack(lent)
    if share:
        same = source.memory(lent) == source.memory(x) and target.place(view) == place
        return view if same else None
    moved = target.move(view, place, dtype)
    # DLPack orders one way only. Until the copy has run, the source's stream must not overwrite
    # `x` nor its allocator reuse it, and JAX has no stream that could be told to wait.
    target.synchronize([moved])
    return moved

"""What keeps a program right in a CUDA graph that the user captures.

Such a graph repeats the launches that it saw, with their arguments and addresses, and no Python.
"""

import sys
from collections.abc import Callable

from portarr import TraceError
from portarr.dispatch.lines import user_line
from portarr.plugin import Array, Arrays, Executable
from portarr_ext.cuda.driver import Driver

_in_graphs: set[Callable[..., Arrays]] = set()
"""The programs whose constants a graph may read. Nothing tells when that graph is gone."""


def captured_streams() -> set[int]:
    """The addresses of torch's and CuPy's current streams, if they are being captured."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    found = set()
    if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        found.add(torch.cuda.current_stream().cuda_stream)
    try:
        stream = cupy and cupy.cuda.get_current_stream()
    except RuntimeError:  # its CUDA may be too new for the driver, where torch's is not
        return found
    return found | {stream.ptr} if stream and stream.ptr and stream.is_capturing() else found


def recorder() -> str | None:
    """The answer to `Backend.recorder`, once a GPU is in use."""
    return "a CUDA graph's capture" if captured_streams() else None


def capturable(driver: Driver, prepare: Callable[[], Executable]) -> Executable:
    """The executable that `prepare` gives, which raises where a graph would replay it wrongly."""
    if captured_streams():
        # Its constants are computed now, and a capture would leave them unwritten.
        raise TraceError(
            f"{user_line()}: the first call for these shapes and dtypes cannot be in a CUDA "
            "graph's capture; make the same call once before the capture"
        )
    executable = prepare()
    run = executable.run

    def checked(*arrays: Array) -> Arrays:
        if streams := captured_streams():
            _check_capture(driver, arrays[0], streams)
            _in_graphs.add(run)
        return run(*arrays)

    return executable._replace(run=checked)


def _check_capture(driver: Driver, like: Array, streams: set[int]) -> None:
    if driver.stream_address(like) not in streams:
        raise TraceError(
            f"{user_line()}: a CUDA graph is being captured on another stream than the current "
            f"one of these {driver.backend.name} arrays, so this call would run once and never be "
            "replayed; make the captured stream current for their library and GPU"
        )
    if not driver.reserves_graph_memory():
        raise TraceError(
            f"{user_line()}: CuPy's default pool would give this call's working memory to other "
            "arrays, which your CUDA graph would then overwrite; capture inside `with "
            "cupy.cuda.using_allocator(pool.malloc)`, with a new MemoryPool that you keep"
        )

"""Whether Metal can build the kernels that `mx.compile` has fused.

MLX stops fusing at 24 arrays, but still adds the operands of what it has taken. If they are too
many it raises as it evaluates (`build_kernel` in mlx/backend/metal/compiled.cpp).
"""

import io
from collections.abc import Sequence

import mlx.core as mx

MOST_ARRAYS = 28
"""A Metal kernel takes 31 buffers, of which the strides, the shape and the rank may need three."""


def widest_kernel(outputs: Sequence[mx.array]) -> int:
    """The most inputs and outputs of any fused kernel behind these unevaluated arrays."""
    mx.export_to_dot(graph := io.StringIO(), *outputs)
    # Each call is written as its label, and then an edge for each input and output.
    calls = graph.getvalue().split('[label ="')
    return max((call.count(" -> ") for call in calls if call.startswith("Compiled")), default=0)


def too_wide(outputs: Sequence[mx.array]) -> str | None:
    """Why Metal could not evaluate these results of a compiled function, if it could not."""
    if (count := widest_kernel(outputs)) > MOST_ARRAYS:
        return f"mx.compile would give one kernel {count} arrays, and Metal takes {MOST_ARRAYS}"
    return None

"""Taking each route of an operation in turn."""

from collections.abc import Callable, Iterator
from typing import Any

from portarr.dispatch.device import resolve
from portarr.plugin import operation_of


def each_route(function: Callable[..., Any], device: Any) -> Iterator[str]:
    """Loop over the routes that `function` has on `device`, the generic one last.

    In the loop's body the route is the operation's only one; a call that it declines runs the
    generic body. Each turn gives the route's kind and name, for messages.

    >>> import numpy as np, portarr as pa
    >>> @pa.op
    ... def double(x):
    ...     return x + x
    >>> _ = double.register("numpy")(lambda x: 2 * x)
    >>> [pa.explain(double, np.ones(1)).kind for _ in each_route(double, "numpy")]
    ['native', 'generic']
    """
    backend = resolve(device)[0]
    backend.load_routes()
    operation = operation_of(function)
    candidates = operation.candidates
    registered = candidates.get(backend.name, [])
    try:
        for candidate in registered:
            candidates[backend.name] = [candidate]
            yield f"{candidate.kind} route {candidate.run.__name__}"
        candidates[backend.name] = []
        yield "generic route"
    finally:
        candidates[backend.name] = registered

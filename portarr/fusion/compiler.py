"""What a backend provides to run graphs, and how one of its compilers is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from portarr.dispatch.backend import Array, Backend
from portarr.dispatch.routes import Kind
from portarr.errors import ArgumentTypeError
from portarr.fusion.graph import INTEGER_OPERATIONS, OPERATIONS, Graph

Columns: TypeAlias = list[Sequence[Array]]
"""For each input or output of a graph, its array in each row."""

NOT_MINE = "these are another compiler's arrays"
"""A reason to decline that is not worth a mention in a route."""


@dataclass(slots=True)
class Findings:
    """What compilers have found out about a launch's arrays, and need not ask of each again.

    Launches share it only if their arrays differ in nothing but their values and addresses.
    """

    sizes: Any = None
    """The number of elements in each row, as a NumPy vector."""
    dense: bool | None = None
    """Whether all are dense arrays of the library's own classes."""
    packed: set[tuple[int, bool]] = field(default_factory=set)
    """Each input whose arrays are all contiguous, and whether all were found writable too."""


@dataclass(slots=True)
class Launch:
    """A graph and the rows to run it on. They are on one device, checked, and not empty."""

    graph: Graph
    columns: Columns
    shapes: Sequence[tuple[int, ...]]
    """The shape of each row. Its arrays may have any strides, and may be read-only."""
    scalars: Sequence[float]
    into: tuple[int | None, ...]
    """For each output, an input of its dtype and shape that may be overwritten or donated."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """Free for a plugin's compiler to use. Nothing in it lasts until the next step or call."""
    findings: Findings = field(default_factory=Findings, kw_only=True)


class Compiler:
    """Turns graphs into kernels for one backend, and caches them by graph."""

    name: str
    """What a route says of it, such as "a host kernel"."""
    kind: Kind = "kernel"
    broadcasts = False
    """Whether `run` takes arrays that only broadcast to their row's shape, as `declines` must."""
    repays: float = 1
    """How many elements of temporary arrays a kernel must spare a program to be worth a launch."""
    operations = OPERATIONS - INTEGER_OPERATIONS - {"remainder"}
    """What the nodes of its graphs may be. The default never grows, though graphs may."""

    def declines(self, launch: Launch) -> str | None:
        """A reason to pass the launch on to the next compiler, and at last to eager code."""
        return None

    def run(self, launches: Sequence[Launch]) -> list[Columns]:
        """The outputs of each launch; for a `total` graph, one column of one 0-d array.

        Every launch must see its inputs as they were before the call. An output that was written
        in place is returned as that very input. `into` may be ignored: the caller then copies.
        """
        raise NotImplementedError


def exclusive(launches: Sequence[Launch]) -> bool:
    """Whether each array that may be overwritten or donated is given only once."""
    spent = [id(x) for one in launches for i in one.into if i is not None for x in one.columns[i]]
    kept = (c for one in launches for i, c in enumerate(one.columns) if i not in one.into)
    unique = set(spent)
    return len(unique) == len(spent) and all(unique.isdisjoint(map(id, c)) for c in kept)


compilers: dict[str, list[Compiler]] = {}


def register_compiler(backend: str, compiler: Compiler) -> None:
    """Add a compiler for the backend of that name, ahead of those it has.

    >>> class Never(Compiler):
    ...     name = "no kernel"
    ...     def declines(self, launch):
    ...         return "it is only an example"
    >>> register_compiler("example", Never())
    """
    if not isinstance(backend, str) or not isinstance(compiler, Compiler):
        raise ArgumentTypeError("register_compiler takes a backend's name and a Compiler instance")
    compilers.setdefault(backend.lower(), []).insert(0, compiler)


def choose(backend: Backend, launch: Launch) -> tuple[Compiler | None, str]:
    """The first compiler that accepts the launch, if any, and the reason that a route gives."""
    backend.load_routes()
    declined: list[str] = []
    for compiler in compilers.get(backend.name, ()):
        unknown = {node.op for node in launch.graph.nodes} - compiler.operations
        reason = f"it has no {min(unknown)}" if unknown else compiler.declines(launch)
        if not reason:
            return compiler, "; ".join([compiler.name, *declined])
        if reason is not NOT_MINE:
            declined.append(f"{compiler.name} declined: {reason}")
    none = f"{backend.name} registers no fusion compiler for these arrays"
    return None, "; ".join(declined) or none

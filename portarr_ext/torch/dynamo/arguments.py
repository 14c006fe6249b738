"""The arguments of a call in a graph: what is fixed of them, and the rest put back at each run."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from portarr.plugin import Array, Arrays
from portarr_ext.torch.dynamo.trees import Skeleton, joined

References: TypeAlias = Sequence[Callable[[], Any]]


def weakly(x: object) -> Callable[[], Any]:
    """A reference to `x`, which is weak if it can be. Dynamo runs a graph only while `x` lives."""
    try:
        return weakref.ref(x)
    except TypeError:
        return lambda: x


class Arguments:
    """A function and its arguments, without the tensors and floats that are the graph's inputs."""

    def __init__(self, skeleton: Skeleton, objects: References, leaves: Sequence[Any]) -> None:
        """An int among the `leaves` is fixed here, as each new one is a new capture."""
        self._skeleton, self._objects = skeleton, objects
        self._fixed = [_fixed(x) for x in leaves]
        places: dict[int, list[int]] = {}
        for at, x in enumerate(leaves):
            if isinstance(x, torch.Tensor):
                places.setdefault(id(x), []).append(at)
        self._tensors = [*places.values()]
        self._floats = [at for at, x in enumerate(leaves) if isinstance(x, torch.SymFloat)]
        self._frozen = [
            isinstance(x, torch.nn.Parameter) and not x.requires_grad for x in self.tensors(leaves)
        ]

    def tensors(self, leaves: Sequence[Any]) -> list[Array]:
        """Each tensor among the leaves, once."""
        return [leaves[places[0]] for places in self._tensors]

    def floats(self, leaves: Sequence[Any]) -> list[Any]:
        """The floats among the leaves that may differ from run to run."""
        return [leaves[at] for at in self._floats]

    def restored(self, tensors: Arrays) -> list[Array]:
        """An operator's tensors as the caller had them: frozen parameters, and no new ties.

        A compiler may give one buffer for two values that it knows to be equal.
        """
        found, seen = [], set()
        for x, frozen in zip(tensors, self._frozen, strict=True):
            view = x.data_ptr(), x.shape
            x = x.detach().clone() if view in seen else x.detach()
            found.append(torch.nn.Parameter(x, requires_grad=False) if frozen else x)
            seen.add(view)
        return found

    def filled(self, tensors: Arrays, floats: Sequence[float]) -> tuple[Any, Any, Any]:
        """The function, its arguments and its keywords."""
        leaves = self._fixed.copy()
        for places, x in zip(self._tensors, tensors, strict=True):
            for at in places:
                leaves[at] = x
        for at, number in zip(self._floats, floats, strict=True):
            leaves[at] = number
        return joined(self._skeleton, leaves, [get() for get in self._objects])


def _fixed(x: Any) -> Any:
    if isinstance(x, torch.Tensor | torch.SymFloat):
        return None
    return int(x) if isinstance(x, torch.SymInt) else x

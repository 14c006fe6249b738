"""The oldest release of each library that the extensions work with, and what an older one gets."""

import pkgutil
import re
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from portarr import DeviceError
from portarr.plugin import Backend

FLOORS = {
    "cupy": "13.6",
    "dask": "2025.10",
    "jax": "0.8",
    "llvmlite": "0.45",
    "mlx": "0.32.5",
    "torch": "2.6",
}


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def older(library: ModuleType, release: str) -> bool:
    """Whether the library is from before that release."""
    return _release(library.__version__) < _release(release)


def too_old(library: ModuleType) -> str | None:
    """What to tell the user, if the library is below its floor."""
    name, version = library.__name__.partition(".")[0], library.__version__
    if not older(library, FLOORS[name]):
        return None
    return f"portarr needs {name} {FLOORS[name]} or later, and this is {version}; upgrade {name}"


class Refusal(Backend):
    """Stands for a library that cannot be used. Only its arrays and its devices raise."""

    protocol = 1

    def __init__(self, name: str, reason: str, *array_types: type) -> None:
        super().__init__()
        self.name, self.reason, self.array_types = name, reason, array_types

    def owns(self, cls: type) -> bool:
        if super().owns(cls):
            raise DeviceError(self.reason)
        return False

    def devices(self) -> Mapping[str, Any]:
        raise DeviceError(self.reason)

    def load_routes(self) -> None:
        raise DeviceError(self.reason)


def checked(library: ModuleType, backend: str, *array_types: type) -> Any:
    """An instance of the class named `backend`, which is imported only if the library will do."""
    if reason := too_old(library):
        return Refusal(library.__name__.partition(".")[0], reason, *array_types)
    return pkgutil.resolve_name(backend)()

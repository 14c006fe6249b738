"""Scientific programs under `compile`, against the faster of `jax.jit` and `torch.compile`.

Each module of this package has `workloads(device)`, with its peers written by hand. One may also
have `memory()`, for rows of what its programs hold on NumPy.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pkgutil import iter_modules

from benchmarks.harness import Row
from benchmarks.programs import timed

NAMES = [module.name for module in iter_modules(__path__) if module.name != "__main__"]
DEVICES = "numpy", "torch:cpu", "mlx"


def rows(
    names: Sequence[str] = (), devices: Sequence[str] = (), alone: bool = False
) -> Iterator[Row]:
    for name in names or NAMES:
        module = import_module(f"{__name__}.{name}")
        for device in devices or DEVICES:
            for workload in module.workloads(device):
                yield from timed(workload, device, alone)
        yield from getattr(module, "memory", list)()

"""Programs at a GPU's real sizes, on torch and CuPy, against what an expert would run.

Each module with `workload(device, toy)` is one program with its peers. With `toy` it is small
enough for a CPU. `steps` and `operations` time single kernels, and have `rows(device, toy)`.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.gpu.small_programs import SMALL
from benchmarks.workloads import Workload

GPUS = "torch:cuda:0", "cupy:0"
HOSTS = "torch:cpu", "numpy"
"""What stands for each GPU at toy sizes."""


def _from_module(module: str, device: str, toy: bool, **sizes: Any) -> Workload:
    return import_module(f"{__name__}.{module}").workload(device, toy, **sizes)


LARGE: dict[str, Callable[[str, bool], Workload]] = {
    "gpt2": partial(_from_module, "gpt2"),
    "llama-1": partial(_from_module, "llama", batch=1),
    "llama-32": partial(_from_module, "llama", batch=32),
    "resnet": partial(_from_module, "resnet"),
    "attention": partial(_from_module, "attention"),
    "wave": partial(_from_module, "wave"),
    "conjugate-gradients": partial(_from_module, "conjugate_gradients"),
    "leapfrog": partial(_from_module, "leapfrog"),
    "forces": partial(_from_module, "forces"),
    "message-passing": partial(_from_module, "message_passing"),
}
WORKLOADS = LARGE | SMALL
KERNELS = "steps", "operations"

"""Programs on torch: a plan, unless torch itself must see the work."""

import torch

from portarr.program.runner import Arrays, Runner, register_runner
from portarr_ext.torch.opaque import opaque


class TorchRunner(Runner):
    def declines(self, inputs: Arrays) -> str | None:
        if torch.is_autocast_enabled("cuda" if inputs[0].is_cuda else "cpu"):
            return "autocast would change the dtypes that a plan relies on"
        return "a meta tensor has no memory" if inputs[0].is_meta else opaque(*inputs)


register_runner("torch", TorchRunner())

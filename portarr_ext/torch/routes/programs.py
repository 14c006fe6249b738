"""Programs on torch: a plan, unless torch itself must see the work."""

import torch

from portarr.program.runner import Arrays, Runner, register_runner
from portarr_ext.torch.opaque import opaque


class TorchRunner(Runner):
    def declines(self, inputs: Arrays) -> str | None:
        kind = inputs[0].device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            return "autocast would change the dtypes that a plan relies on"
        return "a meta tensor has no memory" if inputs[0].is_meta else opaque(*inputs)


register_runner("torch", TorchRunner())

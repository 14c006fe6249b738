"""The PyTorch extension."""

import torch

from portarr_ext.floors import checked

# A scripted module keeps its tensors where a walk would not meet them.
backend = checked(
    torch, "portarr_ext.torch.arrays:TorchBackend", torch.Tensor, torch.jit.ScriptModule
)

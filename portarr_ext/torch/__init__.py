"""The PyTorch extension."""

from portarr_ext.torch.arrays import TorchBackend

backend = TorchBackend()

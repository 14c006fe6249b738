"""Saving and loading trees as safetensors files. docs/checkpoints.md has the format."""

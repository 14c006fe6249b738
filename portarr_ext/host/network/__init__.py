"""Kernels for activations, normalisation, lookups and attention."""

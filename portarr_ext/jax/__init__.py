"""The JAX extension."""

from portarr_ext.jax import pytree
from portarr_ext.jax.arrays import JaxBackend

backend = JaxBackend()
pytree.register()

"""The JAX extension."""

import jax

from portarr_ext.floors import checked

backend = checked(jax, "portarr_ext.jax.arrays:JaxBackend", jax.Array, jax.core.Tracer)

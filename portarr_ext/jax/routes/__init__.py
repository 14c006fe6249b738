"""JAX's routes. Every module here is imported on the first operation."""

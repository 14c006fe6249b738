"""A function as a `Program`: its capture, passes over it, and how a backend runs one."""

"""Nodes that hold programs of their own: loops, branches, and a body over rows of arrays."""

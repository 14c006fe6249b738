"""Trees of arrays: one walk, and what is built on it."""

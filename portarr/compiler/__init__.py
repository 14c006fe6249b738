"""`compile` and `fuse`: from a call to its program, and to an entry that serves later calls."""

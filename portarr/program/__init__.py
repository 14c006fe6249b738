"""`compile`: capturing a whole function as a program, and running that on any backend."""

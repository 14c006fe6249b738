"""The array API standard, written with primitives, and the stand-in that it is given to.

Each function checks its arguments, brings them to one dtype and calls primitives, so it has no
rules of its own and means the same on every backend. It takes stand-ins and real arrays alike.
Where NumPy takes an argument by position that the standard takes by keyword, so does it.
"""

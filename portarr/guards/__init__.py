"""What a captured function read besides its arguments, and whether that is still as it was.

`watch` follows the Python that runs, `frames` works out what each instruction reads, and `reads`
keeps a guard for each. `contents` says what there is to guard in an object that is used whole.
"""

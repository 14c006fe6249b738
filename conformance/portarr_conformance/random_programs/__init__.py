"""Seeded random programs: compiled for a device, and compared with torch in float64.

A program is Python source. The same text runs with portarr's `pa` and `xp`, and with torch behind
those names, so a failure is printed exactly as it ran.
"""

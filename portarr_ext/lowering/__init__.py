"""From a program to loops over memory, for any device whose kernels portarr writes.

`segments` finds the runs of nodes that a `Target` has rules for. The rules tell a `Builder` what
to compute; it gathers that into regions, and gives a list of steps. `memory` places their buffers.
"""

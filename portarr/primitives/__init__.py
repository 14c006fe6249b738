"""The table of primitives, of which every function of the array API standard is made.

An entry takes arguments that `portarr.standard` has checked and brought to one dtype. Where a
function has a kink, its gradient is torch's. That of a complex array points uphill, as in torch.
"""

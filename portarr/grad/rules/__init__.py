"""The derivatives of the array API's functions.

A rule is called as `rule(xp, y, *args, **kwargs)` with the real arrays, just after the function
has returned `y`. It returns one pullback for each array argument: a function from the gradient of
`y` to that argument's, before broadcast axes are summed. A pullback keeps alive only what it
names. Where a function has a kink, the rules take torch's side of it.

A composite is written with other functions of the tape's namespace, and so needs no rule.
"""

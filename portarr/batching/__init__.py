"""`vmap`: running code that was written for one example on a batch of them."""

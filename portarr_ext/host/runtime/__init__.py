"""Running kernels: their frames, the list that holds them, and the threads that share them."""

"""NumPy has no pooling of its own; it takes the host kernels."""

from portarr_ext.host import pool
from portarr_ext.host.views import views

pool.register(views)

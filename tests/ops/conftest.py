import pytest

from portarr_ext.host import conv, jit
from portarr_ext.host.network import attention_lanes
from portarr_ext.host.products import linear


@pytest.fixture(params=[False, True], ids=["narrow", "wide"])
def tiles(request, monkeypatch):
    """Kernels with and without the tiles meant for AVX-512. Any CPU can run either."""
    caches = conv._over_x, conv._over_dy, linear._plan, attention_lanes._kernel
    monkeypatch.setattr(jit, "has_avx512", lambda: request.param)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()

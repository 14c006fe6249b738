import dask
import pytest


def refuse(*args, **kwargs):
    raise AssertionError("a Dask graph was computed")


@pytest.fixture
def lazily():
    """Calls a function, and fails if that computes anything."""

    def call(f, *args, **kwargs):
        with dask.config.set(scheduler=refuse):
            return f(*args, **kwargs)

    with dask.config.set(scheduler="sync"):
        yield call

import pytest

import portarr as pa


@pytest.fixture
def counted():
    """`compile`, with a list of the captures as an attribute of its result."""

    def compile(f):
        captures = []

        def noted(*args, **kwargs):
            captures.append(None)
            return f(*args, **kwargs)

        compiled = pa.compile(noted)
        compiled.captures = captures
        return compiled

    return compile

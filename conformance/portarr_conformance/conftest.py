"""What holds for the kit's own tests, whichever project's folder they are run from."""

import warnings
from collections.abc import Iterator

import pytest

import portarr as pa
from portarr.dispatch.op import built_in
from portarr_conformance import table


def _row(op: str) -> str:
    ours = op.partition("_grad")[0].removesuffix("_mask") in built_in or op == "optim.update"
    return op if ours else "fuse and op"


@pytest.fixture
def device(request: pytest.FixtureRequest, portarr_device: pa.Device) -> Iterator[pa.Device]:
    """Each device under test. The routes that the test takes on it go to the closing table."""
    device = pa.Device(getattr(request, "param", portarr_device))
    with pa.record() as calls, warnings.catch_warnings():
        warnings.simplefilter("error", pa.PortarrWarning)
        yield device
    note = {
        "device": str(device),
        "topic": request.path.stem.removeprefix("test_"),
        "routes": sorted({(_row(c.op), c.kind) for c in calls if c.backend == device.backend}),
    }
    request.node.user_properties.append((table.PROPERTY, note))

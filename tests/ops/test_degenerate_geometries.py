"""More of the kit's degenerate calls, on the backends that need not compile each one."""

import pytest

import portarr as pa
from portarr_conformance.degenerate import FAMILIES, Draw, check, convolutions


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", ["torch:cpu", "mlx"])
def test_many_random_calls(name, family):
    for seed in range(3, 500 if (name, family) == ("torch:cpu", convolutions) else 80):
        check(pa.Device(name), family(Draw(seed)), f"seed {seed}:")

"""Random programs, compiled, against torch in float64. `PORTARR_SEEDS=40:1000` runs others."""

import os

import pytest

pytest.importorskip("torch", reason="torch computes the reference; install portarr[conformance]")

from portarr_conformance.random_programs import check


def seeds(usual):
    """The seeds to run: the first few, unless the environment names a range."""
    return range(*map(int, os.environ.get("PORTARR_SEEDS", f"0:{usual}").split(":")))


@pytest.mark.parametrize("seed", seeds(40))
def test_values_and_gradients(device, seed):
    if failure := check.failure(seed, device):
        pytest.fail(failure, pytrace=False)

"""The kit's random programs and exact results, as generated CUDA in the emulator."""

import pytest

from portarr_conformance import test_exactness
from portarr_conformance.random_programs import check
from portarr_conformance.test_random_programs import seeds

pytestmark = pytest.mark.parametrize("target", ["numpy"], indirect=True)


@pytest.mark.parametrize("seed", seeds(8))
def test_values_and_gradients(target, seed):
    if failure := check.failure(seed, target):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("test", test_exactness.OF_FUSED_INDEXING)
def test_indexing_that_is_fused(target, emulator, test):
    test(target)
    assert emulator.launches

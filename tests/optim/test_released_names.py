"""A plugin that was written against the first release goes on working."""

import jax
import numpy as np
import pytest

import portarr as pa
from portarr import optim
from portarr.plugin import Stepper, backend_of, register_stepper
from portarr.program import stepper
from portarr_conformance import assert_close


@pytest.fixture
def install(monkeypatch):
    def install(x, own):
        name = backend_of(x).name
        monkeypatch.setitem(stepper._steppers, name, stepper.stepper_of(backend_of(x)))
        register_stepper(name, own)

    return install


def test_renew(install):
    class Rounding(Stepper):
        def renew(self, old, new):
            return [*map(np.round, super().renew(old, new))]

    install(x := np.zeros(2), Rounding())
    assert_close(optim.update(optim.setup(optim.SGD(1.0), x), x, np.array([0.2, 0.9]))[1], [0, -1])


def test_home(install):
    class Elsewhere(Stepper):
        def home(self, x):
            return super().home(x) or jax.devices()[1]

    install(x := pa.to_device(np.zeros(2, np.float32), "jax:cpu:0"), Elsewhere())
    assert jax.tree.leaves(optim.setup(optim.SGD(), x))[0].device == jax.devices()[1]

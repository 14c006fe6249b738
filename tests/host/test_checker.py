"""A region whose operands disagree with its loops is refused."""

import numpy as np
import pytest

import portarr as pa
from portarr_ext.lowering import region
from portarr_ext.lowering.checker import LoweringError, check
from portarr_ext.lowering.terms import Extent, Store, Term
from portarr_ext.lowering.views import View

X, Y = View.new("float32", (3, 4)), View.new("float32", (3, 1)).broadcast((3, 4))
LOAD = Term("load", "float32", (), 0)
SUMS = {
    "loops": [Extent(3), Extent(4, "reduced")],
    "reads": [X],
    "writes": [Y],
    "terms": [LOAD, Term("sum", "float32", (0,))],
    "stores": [Store(1)],
}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"reads": [X.mT]}, "has the axes"),
        ({"reads": [X._replace(offset=1)]}, "in a buffer of 12"),
        ({"loops": [Extent(3), Extent(4)]}, "but not both"),
        ({"loops": [Extent(3, "ordered"), Extent(4, "reduced")]}, "others ordered"),
        ({"terms": [LOAD, Term("sum", "float32", (1,))]}, "not yet known"),
        ({"stores": [Store(0)]}, "several values in one place"),
        ({"stores": [Store(1, 0)]}, "does not go with the ordered loops"),
    ],
)
def test_each_fault(change, fault):
    check(**SUMS)
    with pytest.raises(LoweringError, match=fault):
        check(**SUMS | change)


def test_it_runs_for_every_program(monkeypatch):
    monkeypatch.setattr(region, "Extent", lambda size, role: Extent(size))
    with pytest.raises(LoweringError):
        pa.compile(lambda x: pa.namespace(x).sum(x * x, axis=1))(np.ones((3, 5)))

"""An operation that states the types of its results states those that its generic body gives."""

import numpy as np
import pytest

import portarr as pa
from portarr.program.capture import of_generic


def _loss(arrays, ids):
    table, w, gain, keys, values = arrays
    x = pa.gelu(pa.linear(pa.embedding(table, ids), w, gain))
    x = pa.layer_norm(pa.rms_norm(x, gain), None, gain)
    return pa.attention(x, keys, values, causal=True).sum()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("batch", [(), (4,), (2, 4)])
@pytest.mark.parametrize("mapped", [False, True])
def test_stated_types_are_those_of_the_generic_body(dtype, batch, mapped):
    groups = (2,) if batch else ()
    shapes = (11, 3), (6, 3), (6,), (*groups, 7, 6), (*groups, 7, 9)
    arrays, ids = [np.ones(shape, dtype) for shape in shapes], np.ones((*batch, 5), np.int32)
    gradient = pa.value_and_grad(_loss)
    f = pa.compile(
        lambda ids, *arrays: (
            pa.vmap(lambda x: gradient(arrays, x))(ids) if mapped else gradient(arrays, ids)
        )
    )
    plan = f.program(np.stack([ids] * 3) if mapped else ids, *arrays)
    stating = [node for node in plan.everywhere() if getattr(node.primitive, "result_types", None)]
    assert len({node.primitive for node in stating}) == 10
    for node in stating:
        args = [getattr(x, "type", x) for x in node.args]
        body = of_generic(node.primitive.generic, args, plan.site)[0]
        assert [y.type for y in node.results] == [y.type for y in body.outputs], node.primitive

"""`vmap` of products in which the examples share an operand."""

import itertools

import numpy as np
import pytest

import portarr as pa
from portarr_conformance import assert_close

SIZE = 7
PRODUCTS = {
    "matrix by vector": (lambda a, b: a @ b, (3, 4), (4,)),
    "vector by matrix": (lambda a, b: a @ b, (3,), (3, 4)),
    "matrices": (lambda a, b: a @ b, (3, 4), (4, 5)),
    "stacks": (lambda a, b: a @ b, (2, 1, 3, 4), (6, 4, 5)),
    "linear": (lambda x, w: pa.linear(x, w, w[:, 0]), (4,), (3, 4)),
    "einsum": (lambda a, b: pa.einsum("ijk,kj->i", a, b), (3, 4, 2), (2, 4)),
    "tensordot": (lambda a, b: pa.namespace(a, b).tensordot(a, b), (3, 4, 2), (4, 2)),
    "vecdot": (lambda a, b: pa.namespace(a, b).vecdot(a, b), (3, 4), (4,)),
    "vecdot, turned": (lambda a, b: pa.namespace(a, b).vecdot(a, b), (4,), (3, 4)),
}


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_its_gradient_are_products_of_two_matrices(name, side):
    (product, *shapes), rng = PRODUCTS[name], np.random.default_rng(0)
    shared, batch = rng.normal(size=shapes[1 - side]), rng.normal(size=(SIZE, *shapes[side]))

    def loss(example, shared):
        y = product(*(example, shared)[:: -1 if side else 1])
        return pa.namespace(y).sum(y * y)

    def total(shared, batch):
        return pa.namespace(batch).sum(pa.vmap(loss, (0, None))(batch, shared))

    each = pa.vmap(pa.value_and_grad(loss), (0, None))
    looped = [pa.value_and_grad(loss)(x, shared) for x in batch]
    assert_close(list(each(batch, shared)), [*map(np.stack, zip(*looped, strict=True))])
    of_shared = sum(pa.value_and_grad(lambda s, x=x: loss(x, s))(shared)[1] for x in batch)
    assert_close(pa.value_and_grad(total)(shared, batch)[1], of_shared)
    for f, args in ((each, (batch, shared)), (pa.value_and_grad(total), (shared, batch))):
        nodes = pa.compile(f).program(*args).everywhere()
        products = [x for x in nodes if x.primitive.name.endswith(("matmul", "linear"))]
        assert products
        assert not any(SIZE in node.args[1].type.shape[:-2] for node in products)


def test_any_operands_of_a_scaled_product_may_be_shared(device):
    rng = np.random.default_rng(1)
    batches = [np.float32(rng.normal(size=(2, *shape))) for shape in ((3, 2, 4), (4, 1), (2, 1))]
    for axes in [*itertools.product((0, None), repeat=3)][:-1]:
        given = [x if axis == 0 else x[0] for axis, x in zip(axes, batches, strict=True)]
        a, b, c = (x if axis == 0 else x[:1] for axis, x in zip(axes, batches, strict=True))
        f = pa.vmap(lambda a, b, c: pa.batched_matmul(a, b, c, alpha=2, beta=3), axes)
        expected = 2 * a @ b[:, None] + 3 * c[:, None]
        assert_close(f(*pa.to_device(given, device)), expected, atol=1e-5)

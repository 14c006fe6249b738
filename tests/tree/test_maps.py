import copy
import dataclasses
import gc
import random
import weakref

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import portarr as pa


@dataclasses.dataclass
class Box:
    a: object = None
    b: object = None


def test_one_object_is_visited_once_and_equal_objects_stay_distinct():
    w, visited = np.ones(2), []
    layer = [w]
    out = pa.fmap(lambda x: visited.append(x) or x + 1, [layer, layer, w, w.copy(), [w]])
    assert len(visited) == 2
    assert out[0] is out[1] is not out[4]
    assert out[0][0] is out[2] is out[4][0] is not out[3]


def test_ties_false_treats_each_path_alone_and_keeps_cycles():
    layer = {"w": np.ones(2)}
    layer["self"] = layer
    out = pa.fmap(np.negative, [layer, layer], ties=False)
    assert out[0]["w"] is not out[1]["w"]
    assert out[1]["self"] is out[1]


def test_cycles_through_tuples():
    inner = [np.ones(1)]
    tree = (inner,)
    inner.append((tree,))
    out = pa.fmap(np.negative, tree)
    assert out[0][1][0] is out is not tree
    assert out[0][0].tolist() == [-1]


def random_graph(rng):
    arrays = [np.full(1, i + 1.0) for i in range(4)]
    mutable = [rng.choice([list, dict, Box])() for _ in range(6)]
    pool = [*arrays, *mutable, None, "text"]
    for _ in range(3):
        pool.append((rng.choice(pool), rng.choice(pool)))
    for node in mutable:
        a, b = rng.choice(pool), rng.choice(pool)
        if type(node) is list:
            node.extend([a, b])
        else:
            getattr(node, "__dict__", node).update(a=a, b=b)
    return [mutable[0], rng.choice(pool)]


def outline(x, seen):
    """The graph as nested lists, with a number for each mutable object that is met again."""
    if isinstance(x, str | None):
        return x
    if type(x) is not tuple:
        if id(x) in seen:
            return seen[id(x)]
        seen[id(x)] = len(seen)
    if isinstance(x, np.ndarray):
        return x.tolist()
    children = x if isinstance(x, list | tuple) else getattr(x, "__dict__", x).values()
    return [type(x), *(outline(child, seen) for child in children)]


@pytest.mark.parametrize("seed", range(4))
def test_random_graphs_agree_with_deepcopy(seed):
    rng = random.Random(seed)
    for _ in range(100):
        tree = [np.zeros(1), random_graph(rng)]
        # An object that holds no array is kept and not copied, so give each one an array.
        for box in pa.leaves(tree, is_leaf=lambda x: type(x) is Box):
            stack = [box]
            while stack:
                node = stack.pop()
                if type(node) is Box and not hasattr(node, "w"):
                    node.w = tree[0]
                    stack += pa.leaves([node.a, node.b], is_leaf=lambda x: type(x) is Box)
        before = outline(tree, {})
        assert outline(pa.fmap(np.copy, tree), {}) == outline(copy.deepcopy(tree), {})
        assert outline(pa.unflatten(*pa.flatten(tree)[::-1]), {}) == before == outline(tree, {})


def test_is_leaf_does_not_tie_what_python_happens_to_share():
    out = pa.fmap(np.zeros, {"a": (2, 3), "b": (2, 3)}, is_leaf=lambda x: type(x) is tuple)
    assert out["a"] is not out["b"]
    assert pa.fmap(max, [1, 1], [2, 3], is_leaf=lambda x: type(x) is int) == [2, 3]
    assert pa.fmap(str, Box(1.5, "x"), is_leaf=lambda x: type(x) is float) == Box("1.5", "x")


def test_several_trees_match_by_key():
    out = pa.fmap(np.add, Box([np.ones(1)], np.ones(1)), {"b": 10, "a": (np.ones(1),)})
    assert (out.a[0].tolist(), out.b.tolist()) == ([2], [11])


def test_a_tie_that_another_tree_breaks():
    w, g = np.ones(1), np.ones(1)
    with pytest.raises(pa.TieError, match="'a' and 'b'"):
        pa.fmap(np.add, Box(w, w), Box(g, g.copy()))
    layer = [w]
    with pytest.raises(pa.TieError, match=r"'a\.0' and 'b\.0'"):
        pa.fmap(np.add, Box(layer, layer), Box([g], [g.copy()]))
    for other in (Box(g, g), Box(g, None)):
        out = pa.fmap(np.add, Box(w, w), other)
        assert out.a is out.b
        assert out.a.tolist() == [2]
    assert pa.fmap(np.add, Box(w, w), Box(1, 2), ties=False).b.tolist() == [3]


W = np.ones(2)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": {"a": W}}, {"x": {"b": W}}, r"'x\.a'.*an array of shape \(2,\).*keys \['b'\]"),
        ({"x": [W]}, {"x": [W, W]}, r"'x\.1'.*a list of 1.*an array"),
        ({"x": [W]}, {"x": W}, r"'x'.*a list of 1.*an array"),
        ({"x": W}, {"x": [W]}, r"'x'.*an array.*a list of 1"),
        ({"x": None, "y": W}, {"x": W, "y": W}, r"'x'.*None.*an array"),
        (Box(W), {"a": W, "c": W}, r"'c'.*a Box.*an array"),
    ],
)
def test_mismatches_name_the_path_and_both_sides(first, second, message):
    with pytest.raises(pa.TreeError, match=message):
        pa.fmap(pytest.fail, first, second)


def test_paths_print_dotted_and_keep_their_keys():
    path = pa.fmap_with_path(lambda path, x: path, {"layers": [Box(W)]})["layers"][0].a
    assert (str(path), path.keys) == ("layers.0.a", ("layers", 0, "a"))
    assert copy.deepcopy(path).keys == path.keys


def test_an_unregistered_class_crosses_jit_and_compiles_once():
    traces = []

    def step(leaves, structure):
        traces.append(structure)
        box = pa.unflatten(structure, leaves)
        assert box.a is box.b["tied"]
        return box.a * box.b["config"].a[0]

    def call(scale):
        w = jnp.ones(2)
        tree = Box(w, {"tied": w, "config": Box([scale]), "f": len})
        return jitted(*pa.flatten(tree)).tolist()

    jitted = jax.jit(step, static_argnums=1)
    assert [call(2.0), call(2.0), call(3.0)] == [[2, 2], [2, 2], [3, 3]]
    assert len(traces) == 2


def test_structures_differ_where_trees_do():
    trees = [[W, W], [W, W.copy()], (W, W), [W, 1], [W, True], [W, 1.0], {"a": W}, {"b": W}]
    assert len({pa.flatten(tree)[1] for tree in trees}) == len(trees)
    with pytest.raises(pa.TreeError, match="1 leaves but 2"):
        pa.unflatten(pa.flatten([W, W])[1], [W, W])


def test_nothing_keeps_an_array_alive():
    gc.disable()
    try:
        tree = Box([np.ones(1)])
        alive = weakref.ref(tree.a[0])
        structure = pa.flatten(tree)[1]
        pa.to_device(tree, "numpy", dtype="float32")
        pa.fmap(np.add, tree, tree)
        del tree
        assert alive() is None
        assert pa.unflatten(structure, [1]) == Box([1])
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [lambda x: [x], Box])
def test_depth_limit(wrap):
    tree = W
    for _ in range(400):
        tree = wrap(tree)
    assert pa.leaves(pa.fmap(np.add, tree, tree))[0].tolist() == [2, 2]
    with pytest.raises(pa.TreeError, match="400"):
        pa.leaves(wrap(tree))


def test_heavy_sharing_is_not_unfolded():
    tree = W
    for _ in range(200):
        tree = [tree, tree]
    assert len(pa.leaves(pa.to_device(pa.fmap(np.add, tree, tree), "torch"))) == 1


def test_ravel_counts_a_tie_once_and_restores_dtypes():
    w = np.arange(4, dtype=np.float32).reshape(2, 2).T
    vector, unravel = pa.ravel(
        {"w": w, "tied": w, "half": np.ones((), np.float16), "n": np.arange(2)}
    )
    assert (vector.dtype, vector.tolist()) == (np.float32, [0, 2, 1, 3, 1, 0, 1])
    out = unravel(vector * 2)
    assert out["w"] is out["tied"]
    assert out["w"].tolist() == (2 * w).tolist()
    assert (out["half"].dtype, out["n"].dtype) == (np.float16, np.int64)
    with pytest.raises(ValueError, match=r"shape \(7,\)"):
        unravel(vector[1:])
    with pytest.raises(pa.TreeError, match="'1'"):
        pa.ravel([w, np.array([2**24 + 1])])


def test_unravel_is_differentiable():
    vector, unravel = pa.ravel(Box(jnp.ones(2), jnp.ones(1)))
    assert jax.grad(lambda v: 3 * unravel(v).b.sum())(vector).tolist() == [0, 0, 3]


def test_a_call_that_needs_each_path_refuses_too_many():
    doubled, ring = W, [[W] for _ in range(30)]
    for _ in range(40):
        doubled = [doubled, doubled]
    for node in ring:
        node += ring
    for call in (lambda: pa.summary(doubled), lambda: pa.leaves(ring, ties=False)):
        with pytest.raises(pa.TreeError, match="more than 1,000,000 paths"):
            call()
    assert len(pa.leaves([[W, W]] * 1000, ties=False)) == 2000


def test_the_collector_is_left_as_it_was():
    with pytest.raises(ZeroDivisionError):
        pa.leaves([W], is_leaf=lambda x: 1 / 0)
    assert gc.isenabled()
    gc.disable()
    try:
        pa.fmap(np.negative, [W])
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", ["float32", "float64", ml_dtypes.bfloat16, "complex64", "int32"])
def test_a_0d_leaf_stays_an_array(dtype):
    tree = {"scale": np.array(8, dtype), "w": np.ones(2, dtype)}
    for _ in range(3):
        tree = pa.fmap_with_path(lambda path, a: a + a, pa.fmap(lambda a, g: a - g + a, tree, tree))
    assert (type(tree["scale"]), tree["scale"].dtype, tree["scale"]) == (np.ndarray, dtype, 64)
    vector, unravel = pa.ravel([tree, np.ones(1, "complex64")])
    assert type(unravel(vector)[0]["scale"]) is np.ndarray
    assert isinstance(pa.fmap(np.max, tree)["w"], np.generic)

"""Python's own containers and classes."""

import collections
import dataclasses
import enum
import functools
import logging
import threading
import types
import typing
import weakref

import attrs
import numpy as np
import pytest

import portarr as pa


def double(tree):
    return pa.fmap(lambda x: 2 * x, tree)


def paths(tree):
    found = []
    pa.fmap_with_path(lambda path, x: found.append(str(path)) or x, tree)
    return found


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)

    def total(self):
        return self.w.sum()


class Named(typing.NamedTuple):
    w: object
    note: str = "kept"


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: object


@dataclasses.dataclass(frozen=True, slots=True)
class FrozenSlots:
    w: object


class Slots:
    __slots__ = ("__private", "unset", "w")

    def __init__(self, w):
        self.w, self.__private = w, "kept"


class SlotsAndDict(Slots):
    pass


@attrs.frozen
class Attrs:
    w: object


class Generic(typing.Generic[typing.AnyStr]):
    def __init__(self, w):
        self.w = w


class Guarded:
    def __new__(cls, w):
        return super().__new__(cls)

    def __init__(self, w):
        object.__setattr__(self, "w", w)

    def __setattr__(self, name, value):
        raise AttributeError(name)

    def __getattr__(self, name):
        raise KeyError(name)


class Space(types.SimpleNamespace):
    pass


class AttrDict(dict):
    def __init__(self, w):
        super().__init__(w=w)
        self.__dict__ = self


@pytest.mark.parametrize(
    "make",
    [
        *(Named, Frozen, FrozenSlots, Slots, SlotsAndDict, Attrs, Generic, Guarded, AttrDict),
        lambda w: Plain(w=w),
        lambda w: Space(w=w),
        lambda w: types.SimpleNamespace(w=w),
    ],
)
def test_objects_are_entered_without_registration(make):
    tree = make(np.ones(2))
    out = double(tree)
    assert type(out) is type(tree)
    assert (out.w.tolist(), tree.w.tolist()) == ([2, 2], [1, 1])
    assert paths(tree) == ["w"]


def test_private_and_unset_slots():
    out = double(Slots(np.ones(1)))
    assert out._Slots__private == "kept"
    assert not hasattr(out, "unset")


def test_a_field_set_after_construction_is_kept_and_post_init_does_not_run():
    @dataclasses.dataclass
    class Scaled:
        w: object
        count: int = dataclasses.field(init=False, default=0)

        def __post_init__(self):
            self.w = self.w + 100

    tree = Scaled(np.zeros(1))
    tree.count = 5
    out = double(tree)
    assert (out.w.tolist(), out.count) == ([200], 5)


class Tagged(list):
    def __init__(self, tag, *items):
        super().__init__(items)
        self.tag = tag


class TaggedTuple(tuple):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda w: (w,),
        lambda w: Tagged("t", w),
        lambda w: TaggedTuple([w]),
        lambda w: collections.deque([w], maxlen=3),
        lambda w: collections.UserList([w]),
        lambda w: collections.OrderedDict({0: w}),
        lambda w: collections.Counter({0: w}),
        lambda w: types.MappingProxyType({0: w}),
    ],
)
def test_containers_and_their_subclasses(make):
    tree = make(np.ones(1))
    out = double(tree)
    assert type(out) is type(tree)
    assert (out[0].tolist(), tree[0].tolist(), paths(tree)) == ([2], [1], ["0"])
    for name in ("maxlen", "tag"):
        assert getattr(out, name, None) == getattr(tree, name, None)


def test_mappings_keep_order_and_factory():
    ordered = collections.OrderedDict(a=np.ones(1), b=np.ones(1))
    ordered.move_to_end("a")
    assert list(double(ordered)) == ["b", "a"]
    assert list(double({"z": np.ones(1), 3: None, "a": 1})) == ["z", 3, "a"]
    assert double(collections.defaultdict(list, w=np.ones(1)))["new"] == []


def test_user_dict_inside_user_dict():
    tree = collections.UserDict(inner=collections.UserDict(w=np.ones(1)))
    out = double(tree)
    assert (out["inner"]["w"].tolist(), tree["inner"]["w"].tolist()) == ([2], [1])
    assert paths(tree) == ["inner.w"]


def test_partial_and_bound_method_follow_their_arrays():
    owner = Plain(w=np.ones(2))
    out = double([functools.partial(np.add, np.ones(1), dtype=float), owner.total, owner])
    assert out[0](1).tolist() == [3]
    assert out[1]() == 4
    assert out[1].__self__ is out[2]


def test_weak_reference_follows_its_target():
    parent = Plain(w=np.ones(1))
    parent.child = Plain(parent=weakref.ref(parent))
    out = double(parent)
    assert out.child.parent() is out
    assert parent.child.parent() is parent


def test_objects_as_keys_and_in_sets_follow():
    layer = Plain(w=np.ones(1))
    out = double([{layer: "state"}, {layer}, layer])
    assert out[0] == {out[2]: "state"}
    assert out[1] == {out[2]}
    assert out[2] is not layer


def test_mutable_containers_are_rebuilt_even_when_empty():
    tree = {"list": [], "dict": {}, "set": set(), "nested": ([1],)}
    out = double(tree)
    assert out == tree
    assert all(out[key] is not tree[key] for key in tree)
    assert out["nested"][0] is not tree["nested"][0]


def test_objects_with_no_array_come_back_as_themselves():
    with open(__file__) as file:
        kept = [
            *(logging.getLogger("x"), threading.Lock(), file, np.random.default_rng(0), np),
            *(Plain(sizes=[1, 2]), (1, "a"), enum.Enum("E", "a").a, len, Plain, np.float32(1)),
            *(np.array(["a"]), np.array([None]), np.array(["2020"], "M8[Y]"), np.zeros(1, "i4,i4")),
        ]
        assert all(a is b for a, b in zip(double(kept), kept, strict=True))


def closure(w):
    return lambda: w


@pytest.mark.parametrize(
    "hide",
    [closure, lambda w: closure(Plain(w=[w])), lambda w: lambda x=w: x, lambda w: iter([w])],
)
def test_an_array_that_cannot_be_replaced_is_reported(hide):
    tree = {"loss": hide(np.ones(1))}
    with pytest.warns(pa.LeftBehindWarning, match="'loss'") as caught:
        assert double(tree)["loss"] is tree["loss"]
    assert caught[0].filename == __file__
    with pa.strict(), pytest.raises(pa.PortarrError, match="'loss'"):
        pa.to_device(tree, "numpy", dtype="float32")
    assert pa.to_device(tree, "numpy") == tree  # it is where it should be already


def test_register_node_and_leaf_apply_to_classes_already_seen():
    class Cached(Plain):
        pass

    tree = Cached(w=np.ones(1), norm=1.0)
    assert double(tree).norm == 1
    pa.register_node(Cached, lambda n: ({"w": n.w}, None), lambda _, c: Cached(**c, norm=c["w"][0]))
    assert (double(tree).norm, paths(tree)) == (2, ["w"])
    pa.register_leaf(Cached)
    assert double(tree) is tree
    with pytest.raises(TypeError, match="cls must be"):
        pa.register_leaf(dict)


@pytest.mark.parametrize("base", [list, tuple, dict, collections.OrderedDict])
def test_a_subclass_cannot_invent_children(base):
    class Inventive(base):
        def __iter__(self):
            return iter(["invented"] * 3)

        def __len__(self):
            return 3

        def values(self):
            return [np.zeros(1)] * 3

    out = double(Inventive({0: np.ones(1)} if issubclass(base, dict) else [np.ones(1)]))
    assert (type(out), base.__len__(out), out[0].tolist()) == (Inventive, 1, [2])


def test_an_object_whose_only_arrays_are_tied_or_are_text():
    w, names = np.ones(1), Plain(names=np.array(["a"]))
    out = double([w, Plain(inner=(Plain(w=w),)), names, names.names])
    assert out[1].inner[0].w is out[0]
    assert out[2] is names and out[3] is names.names

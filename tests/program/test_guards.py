"""Whatever Python holds and a compiled function reads, a change to it is seen, and nothing else."""

import array
import collections
import contextlib
import contextvars
import copy
import cProfile
import dataclasses
import enum
import functools
import importlib
import logging
import operator
import os
import site
import sys
import textwrap
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import einops.array_api
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import scipy.special
import sklearn
import torch

import portarr as pa
from portarr import optim
from portarr_conformance import assert_close
from portarr_ext.torch.arrays import _Snapshot

X = np.array([1.0, 2.0])


class Box:
    def __init__(self, scale=1.0):
        self.scale = scale


def setter(holder, name="scale"):
    return functools.partial(setattr, holder, name)


def item_setter(holder, key):
    return functools.partial(operator.setitem, holder, key)


READS = {}


def case(make):
    """`make(monkeypatch)` gives a function that reads a number, and one that changes it."""
    READS[make.__name__] = make
    return make


def module(monkeypatch, name="settings_under_test"):
    monkeypatch.setitem(sys.modules, name, own := types.ModuleType(name))
    own.SCALE = 1.0
    return own


@case
def attribute_of_a_cached_result(_):
    get = functools.cache(lambda: Box())
    return lambda: get().scale, lambda value: setattr(get(), "scale", value)


@case
def cache_that_is_cleared(_):
    box = Box()
    get = functools.lru_cache(8)(lambda name: box.scale)
    return lambda: get("a"), lambda value: (setattr(box, "scale", value), get.cache_clear())


@case
def cached_class(_):
    get = functools.lru_cache(8)(Box)
    return lambda: get(1.0).scale, lambda value: setattr(get(1.0), "scale", value)


@case
def context_variable(_):
    variable = contextvars.ContextVar("scale", default=1.0)
    return lambda: variable.get(), variable.set


@case
def context_variable_with_no_value(_):
    variable = contextvars.ContextVar("scale")
    return lambda: variable.get(Box()).scale, lambda value: variable.set(Box(value))


@case
def thread_local(_):
    local = threading.local()
    return lambda: getattr(local, "scale", 1.0), setter(local)


@case
def import_inside(monkeypatch):
    def read():
        from settings_under_test import SCALE

        return SCALE

    return read, setter(module(monkeypatch), "SCALE")


@case
def module_that_is_replaced(monkeypatch):
    def read():
        import settings_under_test

        return settings_under_test.SCALE

    module(monkeypatch)
    return read, lambda value: setattr(module(monkeypatch), "SCALE", value)


@case
def import_module(monkeypatch):
    own = module(monkeypatch)
    return lambda: importlib.import_module("settings_under_test").SCALE, setter(own, "SCALE")


@case
def built_in_import(monkeypatch):
    own = module(monkeypatch)
    return lambda: __import__("settings_under_test").SCALE, setter(own, "SCALE")


@case
def environment(monkeypatch):
    def change(value):
        monkeypatch.setenv("SCALE_UNDER_TEST", str(value))

    return lambda: float(os.getenv("SCALE_UNDER_TEST", "1")), change


@case
def computed_name(monkeypatch):
    own, name = module(monkeypatch), "scale"
    return lambda: getattr(own, name.upper()), setter(own, "SCALE")


@case
def computed_global(monkeypatch):
    name = "SCALE_UNDER_TEST"
    return lambda: globals().get(name, 1.0), functools.partial(monkeypatch.setitem, globals(), name)


@case
def either_of_two_modules(monkeypatch):
    modules = [module(monkeypatch), module(monkeypatch, "other_under_test")]
    return lambda: max(modules, key=lambda own: own.__name__).SCALE, setter(modules[0], "SCALE")


@case
def buffer(_):
    values = array.array("d", [1.0])
    return lambda: values[0], item_setter(values, 0)


@case
def gradient_of_a_tensor(_):
    w = torch.ones((), requires_grad=True)
    w.grad = torch.ones(())
    return lambda: w.grad.item(), lambda value: setattr(w, "grad", torch.tensor(value))


@case
def gradient_that_accumulates(_):
    w = torch.ones((), requires_grad=True)
    w.grad = torch.ones(())
    return lambda: float(w.grad), lambda value: w.grad.fill_(value)


@case
def parameter_of_a_torch_module(_):
    layer = torch.nn.Sequential(torch.nn.Linear(1, 1))
    return lambda: layer[0].weight.item(), lambda value: layer[0].weight.data.fill_(value)


@case
def configuration_of_sklearn(monkeypatch):
    sklearn.get_config()
    monkeypatch.setattr(sklearn._config._threadlocal, "global_config", sklearn.get_config())
    return (
        lambda: sklearn.get_config()["working_memory"],
        lambda value: sklearn.set_config(working_memory=value),
    )


@case
def slots(_):
    box = dataclasses.make_dataclass("Slotted", ["scale"], slots=True)(1.0)
    return lambda: box.scale, setter(box)


@case
def property_of_a_base(_):
    class Derived(Box):
        @property
        def inner(self):
            return self._inner

        def read(self):
            return super().__getattribute__("inner").scale

    box = Derived()
    box._inner = Box()
    return box.read, setter(box._inner)


@case
def class_attribute_of_a_new_instance(_):
    class Layer:
        scale = 1.0

    return lambda: Layer().scale, setter(Layer)


@case
def argument_of_a_constructor(_):
    box = Box()
    return lambda: Box(box).scale.scale, setter(box)


@case
def default_argument(_):
    box = Box()
    return lambda box=box: box.scale, setter(box)


@case
def getter_written_in_c(_):
    boxes = [Box(), Box()]
    return lambda: sum(map(operator.attrgetter("scale"), boxes)), setter(boxes[1])


@case
def comprehension(_):
    boxes = {"a": Box(), "b": Box()}
    return lambda: sum([box.scale for box in boxes.values()]), setter(boxes["b"])


@case
def nested_items(_):
    table = {"a": [{"b": 1.0}]}
    return lambda: table["a"][0]["b"], item_setter(table["a"][0], "b")


@case
def renamed_key(_):
    table = {"1.0": None}
    return lambda: float(next(iter(table))), lambda value: (
        table.clear(),
        table.update({str(value): None}),
    )


@case
def containers_of_the_standard_library(_):
    table = collections.ChainMap({}, collections.defaultdict(float))
    return lambda: table["a"], item_setter(table.maps[0], "a")


@case
def deque(_):
    values = collections.deque([1.0])
    return lambda: values[-1], values.append


@case
def weak_reference(_):
    reference = weakref.ref(box := Box())
    return lambda: reference().scale, setter(box)


@case
def deep_copy(_):
    box = Box(Box())
    return lambda: copy.deepcopy(box).scale.scale, setter(box.scale)


@case
def text_template(_):
    box, template = Box(), "{0.scale}"
    return lambda: float(template.format(box)), setter(box)


@case
def pattern(_):
    box = Box()

    def read():
        match box:
            case Box(scale=value):
                return value

    return read, setter(box)


@case
def enumeration(_):
    Mode, box = enum.Enum("Mode", {"A": 1.0, "B": 2.0, "C": 3.0}), Box()
    box.scale = Mode.A
    return lambda: box.scale.value, lambda value: setattr(box, "scale", Mode(value))


@case
def generator_and_context_manager(_):
    box = Box()

    @contextlib.contextmanager
    def opened():
        yield box

    def read():
        with opened() as own:
            return own.scale

    return read, setter(box)


@case
def cell_of_an_inner_function(_):
    scale = 1.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda: (lambda: scale)(), change


@case
def tree_that_portarr_walks(_):
    box = Box(np.ones(()))
    return lambda: float(pa.leaves([box])[0]), lambda value: setattr(box, "scale", np.array(value))


@case
def state_of_an_optimiser(_):
    box = Box(optim.setup(optim.SGD(1.0), X))
    return (
        lambda: box.scale.leaves[""]["rule"].lr,
        lambda value: setattr(box, "scale", optim.adjust(box.scale, lr=value)),
    )


@case
def rule_of_an_operation(_):
    box = Box()
    double = pa.op(lambda x: x * 2)
    double.gradient(lambda dy, y, x: (dy * box.scale,))
    return lambda: pa.value_and_grad(double)(np.ones(()))[1], setter(box)


@case
def long_function(_):
    names = {f"name{i}": Box() for i in range(300)}
    return eval(f"lambda: {' + '.join(f'{name}.scale' for name in names)}", names), setter(
        names["name299"]
    )


@case
def module_that_is_also_used_whole(monkeypatch):
    own = module(monkeypatch)
    return lambda: (repr(own) and own).SCALE * own.SCALE, setter(own, "SCALE")


@case
def imported_by_name_and_kept(monkeypatch):
    def read():
        found = importlib.import_module("settings_under_test")
        return found.SCALE

    return read, setter(module(monkeypatch), "SCALE")


@case
def extended_list(_):
    values = [1.0]

    def read():
        first, second = [], []
        first.extend(values)
        second[:] = values
        return sum(first) * sum(second)

    return read, values.append


@case
def length(_):
    values = []
    return lambda: len(values) if values else 0.5, values.append


@case
def inherited_through_super(_):
    class Base:
        scale = 1.0

    class Derived(Base):
        def read(self):
            return super().scale

    return Derived().read, setter(Base)


@case
def class_that_is_replaced(_):
    box = type("Before", (), {"own": 1.0})()
    return lambda: box.own, lambda value: setattr(
        box, "__class__", type("After", (), {"own": value})
    )


@case
def class_given_to_a_getter(_):
    cls = type("Options", (), {"scale": 1.0})
    return lambda: operator.attrgetter("scale")(cls), setter(cls)


@case
def dictionary_of_a_class(_):
    cls = type("Options", (), {"scale": 1.0})
    return lambda: cls.__dict__["scale"], setter(cls)


@case
def attribute_of_a_function(_):
    functions = [lambda: None]
    functions[0].scale = 1.0
    return lambda: next(iter(functions)).scale, setter(functions[0])


@case
def attribute_of_a_tensor(_):
    (w := torch.ones(())).scale = 1.0
    return lambda: w.item() * w.scale, setter(w)


@case
def weak_proxy_and_dictionary(_):
    proxy, table = weakref.proxy(box := Box()), weakref.WeakValueDictionary({"a": (other := Box())})
    return lambda: proxy.scale + table["a"].scale, lambda value: setattr(
        [box, other][value > 2], "scale", value
    )


@case
def level_of_a_logger(_):
    logger = logging.Logger("under test", 1)
    return lambda: logger.getEffectiveLevel(), lambda value: logger.setLevel(int(value))


@case
def global_that_comes_to_hide_a_builtin(_):
    names = {}
    return eval("lambda: abs(1.0)", names), lambda value: names.update(abs=lambda _: value)


@case
def item_of_an_object_array(_):
    boxes = np.array([Box()])
    return lambda: boxes[0].scale, setter(boxes[0])


@case
def module_in_a_template(monkeypatch):
    own, template = module(monkeypatch), "{0.SCALE}"
    return lambda: float(template.format(own)), setter(own, "SCALE")


@case
def dictionary_that_instances_share(_):
    shared = {"scale": 1.0}

    class Shared:
        def __init__(self):
            self.__dict__ = shared

    return lambda: Shared().scale, item_setter(shared, "scale")


@pytest.mark.parametrize("name", READS)
def test_a_change_is_seen_and_causes_one_capture(name, counted, monkeypatch):
    read, change = READS[name](monkeypatch)
    f = counted(lambda x: x * read())
    for value in 2.0, 3.0:
        f(X), f(X)  # the first may fill a cache, and so change what it read
        before = len(f.captures)
        assert_close(f(X), X * (old := read()))
        assert len(f.captures) == before
        change(value)
        assert_close(f(X), X * read())
        assert read() != old


def test_what_another_thread_reads_is_never_stale():
    box = Box()
    with ThreadPoolExecutor(1) as pool:
        f = pa.compile(lambda x: x * pool.submit(lambda: box.scale).result())
        for box.scale in 1.0, 2.0:
            assert_close(f(X), X * box.scale)


def test_only_what_is_read_of_a_large_object_is_guarded():
    square = functools.cache(lambda n: n * n)
    (box := Box()).rows = [{"a": i} for i in range(1000)]
    f = pa.compile(
        lambda x, rate: (
            x * rate * square(2) * (len(box.rows) if box.rows and type(x.shape) is tuple else 0)
        )
    )
    for rate in 1.0, 2.0, 3.0:
        box.rows[0]["a"] = square(int(rate) + 2)
        assert_close(f(X, rate), X * rate * 4000)
    assert f._captures.count == 1


def test_an_argument_that_is_no_tree_is_read_too():
    class Options:
        scale = 1.0

    pa.register_leaf(Options)
    f = pa.compile(lambda x, values, options: x * values[0] * options.scale)
    values, options = array.array("d", [2.0]), Options()
    assert_close(f(X, values, options), 2 * X)
    values[0] = 3
    assert_close(f(X, values, options), 3 * X)
    options.scale = 2.0
    assert_close(f(X, values, options), 6 * X)


def test_each_thread_gets_its_own_local():
    local, found = threading.local(), []
    f = pa.compile(lambda x: x * local.scale)

    def work(scale):
        local.scale = scale
        found.append(f(X))

    for scale in 1.0, 2.0:
        (thread := threading.Thread(target=work, args=[scale])).start()
        thread.join()
    assert_close(found, [X, 2 * X])


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A package as a `.pth` file or `--user` installs one, or else as if in the environment."""

    def install(text, in_environment):
        (tmp_path / "library_under_test.py").write_text(textwrap.dedent(text))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "library_under_test", raising=False)
        library = importlib.import_module("library_under_test")
        if in_environment:
            library.__file__ = os.path.join(site.getsitepackages()[0], "library_under_test.py")
        return library

    return install


@pytest.mark.parametrize("in_environment", [False, True])
def test_a_library_is_guarded_by_what_ran_wherever_it_is(installed, in_environment):
    text = """
        OPTIONS = {"scale": 2.0, "tables": {i: [i] for i in range(10_000)}}

        def scaled(x, check=False):
            return x * OPTIONS["scale"] * (len(OPTIONS["tables"]) if check else 1)
    """
    library = installed(text, in_environment)
    f = pa.compile(lambda x: library.scaled(x))
    assert_close(f(X), 2 * X)
    library.OPTIONS["tables"][0].append(1)
    library.OPTIONS["other"] = 1
    assert_close(f(X), 2 * X)
    assert f._captures.count == 1
    library.OPTIONS["scale"] = 3.0
    assert_close(f(X), 3 * X)


def test_the_modes_of_torch_are_seen():
    x = torch.ones(2)
    f = pa.compile(lambda x: x * (2 if torch.is_grad_enabled() else 3))
    with torch.no_grad():
        assert_close(f(x), [3, 3])
    assert_close(f(x), [2, 2])
    tenth, cast = pa.compile(lambda x: x * torch.tensor(0.1).item()), pa.compile(lambda t: t * 0.1)
    single = tenth(X), cast(torch.ones(1, dtype=torch.int64))
    try:
        torch.set_default_dtype(torch.float64)
        assert tenth(X)[0] == 0.1 != single[0][0]
        assert cast(torch.ones(1, dtype=torch.int64)).dtype == torch.float64 != single[1].dtype
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_mode_that_a_function_does_not_use_causes_no_capture(counted):
    f = counted(lambda x: pa.relu(x))
    with torch.no_grad():
        f(torch.ones(2))
    f(torch.ones(2))
    assert len(f.captures) == 1


def test_x64_on_jax_is_seen():
    x = jnp.ones(2, "float32")
    f = pa.compile(lambda x: (pa.namespace(x).argmax(x), jax.config.jax_enable_x64))
    for wide in False, True, False:
        with jax.enable_x64(wide):
            index, seen = f(x)
            assert (index.dtype.name, seen) == ("int64" if wide else "int32", wide)


def test_a_tensor_off_the_host_is_compared_by_its_bits():
    x = torch.tensor([[0.0, torch.nan]]).T
    before = _Snapshot(x)
    assert before == _Snapshot(x) and hash(before) == hash(_Snapshot(x))
    x.data[0] = -0.0
    assert before != _Snapshot(x)


@pytest.mark.parametrize(
    "kind", [type, lambda s: type(s * 2), lambda s: next(map(type, [s])), lambda s: type([s][0])]
)
def test_a_float_has_its_own_type(kind):
    f = pa.compile(lambda x, s: x * (s if kind(s) is float else -1))
    assert_close([f(X, s) for s in (2.0, 3.0, np.float64(3))], [2 * X, 3 * X, -X])
    fused = pa.fuse(lambda xp, x, s: x * (s if kind(s) is float else -1))
    assert_close([fused(X, s) for s in (2.0, 3.0)], [2 * X, 3 * X])


def test_only_the_float_whose_type_was_asked_for_stops_being_an_input():
    f = pa.compile(lambda x, a, b: x * a * b if type(a) is float else x)
    assert_close([f(X, 2.0, b) for b in (1.0, 2.0, 3.0)], [2 * X, 4 * X, 6 * X])
    assert f._captures.count == 1


def test_the_text_of_a_float_follows_it():
    f = pa.compile(lambda x, s: (x, f"{s!r}"))
    assert [f(X, s)[1] for s in (0.5, 1.5)] == ["0.5", "1.5"]


def test_logs_counts_and_settings_that_are_restored_cause_no_capture(counted, caplog):
    box, log, stack = Box(), [], []
    box.calls, variable = 0, contextvars.ContextVar("scale", default=1.0)

    def plain(x):
        box.calls += 1
        box.last = object()
        log.append("ran")
        logging.getLogger("under test").warning("ran")
        token = variable.set(2.0)
        stack.append(3.0)
        y = x * variable.get() * stack[-1]
        stack.pop(), variable.reset(token)
        return y

    f = counted(plain)
    assert_close([f(X), plain(X), f(X)], [6 * X] * 3)
    assert len(f.captures) == 1


def test_a_count_or_a_log_that_is_read_is_never_stale():
    box, log = Box(0), []

    def counting(x):
        box.scale += 1
        return x * vars(box).copy()["scale"]

    def logging(x):
        log.append(1)
        return x * len(log)

    for f in map(pa.compile, (counting, logging)):
        assert_close([f(X) for _ in range(3)], [X, 2 * X, 3 * X])


def test_other_libraries_code_is_captured_at_most_twice(counted):
    def plain(x):
        y = einops.array_api.rearrange(x, "(a b) -> b a", a=2)
        return scipy.special.logsumexp(y, axis=1) * float(scipy.signal.butter(4, 0.2)[0][0])

    f, x = counted(plain), np.arange(6.0)
    for _ in range(4):
        assert_close(f(x), plain(x))
    assert len(f.captures) <= 2


def test_a_debuggers_tracing_goes_on():
    lines, before = [], sys.gettrace()

    def plain(x):
        return x * box.scale

    def tracer(frame, event, arg):
        lines.extend([event] * (frame.f_code is plain.__code__))
        return tracer

    box, f = Box(), pa.compile(plain)
    sys.settrace(tracer)
    try:
        f(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    box.scale = 2.0
    assert lines == ["call", "line", "return"]
    assert_close(f(X), 2 * X)


def test_a_function_that_stops_the_tracing_is_never_stale():
    box = Box()
    f = pa.compile(lambda x: (sys.settrace(None), x * box.scale)[1])
    assert_close(f(X), X)
    box.scale = 2.0
    assert_close(f(X), 2 * X)


def test_a_rule_inside_a_program_sees_what_it_reads():
    box = Box()

    @dataclasses.dataclass(frozen=True)
    class Scaled(optim.Rule):
        def apply(self, xp, state, x, dx, t):
            return state, box.scale * dx

    f = pa.compile(lambda x: optim.update(optim.setup(Scaled(), x), x, x)[1])
    for box.scale in 0.5, 0.25:
        assert_close(f(X), X - box.scale * X)


def test_a_read_after_a_profiler_has_started_is_seen():
    settings = {"scale": 2.0}

    @pa.compile
    def f(x):
        with cProfile.Profile():
            pass
        return x * settings["scale"]

    assert_close(f(X), X * 2)
    settings["scale"] = 5.0
    assert_close(f(X), X * 5)

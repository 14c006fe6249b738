"""Following one running frame's instructions, to learn which outer values it reads.

Python does not show a frame's stack, so its top is rebuilt here from real variables and pure
lookups. Any instruction that is not understood counts as using all that is on the stack whole.
That can only add guards, so a new release of Python is slower here at worst, and never wrong.
"""

import collections
import decimal
import dis
import functools
import importlib.util
import inspect
import itertools
import logging
import operator
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from portarr.dispatch.interpreter import Traced
from portarr.dispatch.late import Late
from portarr.guards.contents import ABSENT, Cache, in_class, is_followed, is_module, package_of
from portarr.guards.reads import UNKNOWN, Reads
from portarr.tree.kinds import ATOMS

_NULL = object()
"""The empty place that Python keeps beside a function that it will call."""
_GROWING = {
    *(list.append, list.extend, set.add, collections.deque.append, collections.deque.extend),
}
_IDLE = {
    *("NOP", "RESUME", "PRECALL", "NOT_TAKEN", "COPY_FREE_VARS", "MAKE_CELL"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "RETURN_VALUE"),
}
_ONE_RESULT = (
    *("BINARY_", "COMPARE_OP", "UNARY_", "BUILD_", "FORMAT_", "GET_ITER"),
    *("CALL_FUNCTION_EX", "MAKE_FUNCTION"),
)
_STAND_INS = Traced, Late
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_QUESTIONS = (
    *(threading.Event.is_set, logging.Logger.isEnabledFor, logging.Logger.getEffectiveLevel),
    decimal.getcontext,
)
"""Unfollowed functions that give some of Python's own state."""
_CONSTANTS = {"LOAD_CONST", "LOAD_SMALL_INT"}
if sys.version_info >= (3, 15):  # in 3.14, `dis` gives only the constant's number
    _CONSTANTS.add("LOAD_COMMON_CONSTANT")


class Step(NamedTuple):
    """One instruction, and the method of `Reader` that follows it."""

    follow: Callable[["Reader", "Step"], None]
    name: str
    argument: Any
    effect: int
    """How much deeper it leaves the stack."""
    only_adds: bool
    """Whether it loads what is only added to, as in `calls += 1`."""


@functools.lru_cache(4096)
def steps_of(code: types.CodeType) -> dict[int, Step]:
    """By offset. A long instruction is found at each of its parts, of which Python reports some."""
    whole = [*dis.get_instructions(code)]
    listed = [instruction for instruction in whole if instruction.opname != "EXTENDED_ARG"]
    steps = {}
    for i, instruction in enumerate(listed):
        name = (
            "BINARY_SUBSCR"
            if (instruction.opname, instruction.argrepr) == ("BINARY_OP", "[]")
            else instruction.opname
        )
        effect = dis.stack_effect(instruction.opcode, instruction.arg, jump=False)
        steps[instruction.offset] = Step(
            _follower(instruction, name), name, instruction.argval, effect, _adds(listed, i)
        )
    for instruction, after in reversed([*itertools.pairwise(whole)]):
        steps.setdefault(instruction.offset, steps[after.offset])
    return steps


def _adds(listed: Sequence[dis.Instruction], i: int) -> bool:
    after = [later for later in listed[i + 1 : i + 6] if later.opname != "SWAP"]
    if len(after) < 3 or after[0].opname not in _CONSTANTS or after[1].argrepr != "+=":
        return False
    return after[2].opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "STORE_SUBSCR")


def _follower(instruction: dis.Instruction, name: str) -> Callable[["Reader", Step], None]:
    if name in _IDLE:
        return lambda reader, step: None
    if name in _CONSTANTS:
        return lambda reader, step: reader.stack.append(step.argument)
    if name in _FOLLOWERS:
        return _FOLLOWERS[name]
    if "_FAST" in name and name.startswith(("LOAD_", "STORE_")):
        return Reader.local
    if name.startswith("POP_JUMP"):
        return Reader.pop_only if name.endswith("NONE") else Reader.test
    if name.startswith(_ONE_RESULT):
        return Reader.combine
    return Reader.free_variable if instruction.opcode in dis.hasfree else Reader.give_up


def _is_plain(key: Any) -> bool:
    """Whether it can be looked up with no code run, and is the same key in a later call."""
    if type(key) is tuple:
        return all(map(_is_plain, key))
    return type(key) in ATOMS or type(key) is type or type(key) is types.FunctionType


def _followed_function(f: Any) -> bool:
    return type(f) is types.FunctionType and is_followed(package_of(f))


class Reader:
    """Each method follows an instruction just before Python runs it."""

    def __init__(self, reads: Reads, frame: types.FrameType) -> None:
        self.reads, self.frame, self.code = reads, frame, frame.f_code
        self.stack: list[Any] = []
        self.awaited: types.CodeType | None = None
        """The code whose result belongs on top of the stack, where `UNKNOWN` stands for now."""
        self.last: Step | None = None
        """The latest instruction that was reported, unless an exception has come since."""
        self._steps = steps_of(self.code)
        self._imported: str | None = None
        self._has_keywords = False

    def advance(self) -> None:
        step = self._steps[self.frame.f_lasti]
        if step is self.last:
            return
        if self._imported:
            name, self._imported = self._imported, None
            module = self.reads.item(sys.modules, name, f"the module {name}")
            self.stack[-1:] = [module if step.name == "IMPORT_FROM" else UNKNOWN]
        self.last, self.awaited = step, None
        step.follow(self, step)

    def _pop(self, count: int) -> list[Any]:
        if (start := len(stack := self.stack) - count) < 0:
            stack[:0], start = [UNKNOWN] * -start, 0
        found = stack[start:]
        del stack[start:]
        return found

    def _push(self, value: Any, step: Step | None = None, popped: int = 0) -> None:
        """With a `step`, also the empty place that it leaves if it loads a function to call."""
        if step and step.effect + popped > 1:
            self.stack.append(_NULL)
        self.stack.append(UNKNOWN if value is ABSENT else value)

    def _use(self, *values: Any) -> Any:
        for x in values:
            if x is UNKNOWN or x is _NULL or (cls := type(x)) in ATOMS or issubclass(cls, Traced):
                continue
            if cls is tuple and ATOMS.issuperset(map(type, x)):  # such as a shape
                continue
            if cls is not types.FunctionType or self.reads.is_outer(x):
                self.reads.used(x)
        return UNKNOWN

    # The stack

    def give_up(self, step: Step) -> None:
        self._use(*self._pop(len(self.stack)))

    def combine(self, step: Step) -> None:
        self._push(self._use(*self._pop(1 - step.effect)))

    def test(self, step: Step) -> None:
        self._sized(*self._pop(1), "__bool__", "__len__")

    def truth(self, step: Step) -> None:
        self.test(step)
        self._push(UNKNOWN)

    def _sized(self, x: Any, *methods: str) -> Any:
        """The first of these methods that `x` has is about to be called."""
        found = (self.reads.class_attribute(type(x), name) for name in methods)
        method = next((candidate for candidate in found if candidate is not ABSENT), None)
        if type(x) in _CONTAINERS:
            self.reads.length(x)
        elif method is not None and not _followed_function(method):
            self._use(x)
        return UNKNOWN

    def pop_only(self, step: Step) -> None:
        self._pop(1)

    def identity(self, step: Step) -> None:
        self._pop(2)
        self._push(UNKNOWN)

    def copy(self, step: Step) -> None:
        top = self._pop(step.argument)
        self.stack += [*top, top[0]]

    def swap(self, step: Step) -> None:
        first, *between, last = self._pop(step.argument)
        self.stack += [last, *between, first]

    def pack(self, step: Step) -> None:
        items = self._pop(step.argument)
        self._push(self._use(*items) if any(x is UNKNOWN for x in items) else tuple(items))

    # Variables

    def load_local(self, step: Step) -> None:
        self.stack.append(self.frame.f_locals.get(step.argument, UNKNOWN))

    def local(self, step: Step) -> None:
        """One or two loads or stores. What is stored is found again as the variable's value."""
        names = step.argument if type(step.argument) is tuple else (step.argument,)
        verbs = [word for word in step.name.split("_") if word in ("LOAD", "STORE")]
        stored = {}
        for verb, name in zip(verbs, names, strict=True):
            if verb == "STORE":
                (stored[name],) = self._pop(1)
            elif name not in stored:
                self._push(self.frame.f_locals.get(name, UNKNOWN))
            else:
                self._push(stored[name])

    def variable(self, step: Step) -> None:
        name, frame = step.argument, self.frame
        may_be_local = step.name == "LOAD_NAME" and frame.f_locals is not frame.f_globals
        if may_be_local and name in frame.f_locals:
            return self._push(frame.f_locals[name])
        found = self.reads.item(frame.f_globals, name, name, step.only_adds)
        self._push(frame.f_builtins.get(name, ABSENT) if found is ABSENT else found, step)

    def store_variable(self, step: Step) -> None:
        self._pop(1)
        self.reads.written(self.frame.f_globals, step.argument)

    def _cell(self, step: Step) -> Any:
        value = self.frame.f_locals.get(step.argument, ABSENT)
        if step.argument in self.code.co_freevars:
            self.reads.cell(self.code, step.argument, value, step.only_adds)
        return value

    def load_cell(self, step: Step) -> None:
        self._push(self._cell(step))

    def store_cell(self, step: Step) -> None:
        self._pop(1)
        if (name := step.argument) in self.code.co_freevars:
            self.reads.cell_written(self.code, name, self.frame.f_locals.get(name, ABSENT))

    def free_variable(self, step: Step) -> None:
        self.stack.append(self._cell(step))
        self.give_up(step)

    def import_module(self, step: Step) -> None:
        level, _ = self._pop(2)
        relative = "." * level + step.argument if type(level) is int else step.argument
        self._imported = importlib.util.resolve_name(
            relative, self.frame.f_globals.get("__package__")
        )
        self._push(UNKNOWN)

    def import_from(self, step: Step) -> None:
        (module,) = self._pop(1)
        self._push(module)
        self._push(self._attribute(module, step.argument))

    # Attributes

    def attribute(self, step: Step) -> None:
        self._push(self._attribute(self._pop(1)[0], step.argument, step.only_adds), step, 1)

    def _attribute(self, x: Any, name: str, only_adds: bool = False) -> Any:
        """What Python's own lookup will find, without running any code that is followed."""
        reads, cls = self.reads, type(x)
        if x is UNKNOWN:
            reads.unknown_attribute(name)
            return UNKNOWN
        if issubclass(cls, Traced) and name == "shape":  # which is then known not to be a float
            return x.shape
        if cls is str and name == "format":  # whose fields may name attributes
            return types.MethodType(str.format, x)
        if cls in ATOMS or issubclass(cls, _STAND_INS):
            return UNKNOWN
        if cls is super:
            return self._inherited(x.__thisclass__, x.__self__, name)
        if cls in weakref.ProxyTypes:
            return reads.repeated(x, name)
        if issubclass(cls, type):
            return self._of_class(x, name, only_adds)
        if is_module(x):
            reads.reached(x, vars(x).get("__name__", ""))
        elif type(in_class(cls, "__getattribute__")) is types.FunctionType:
            return self._use(x)
        outer, inherited = reads.is_outer(x), reads.class_attribute(cls, name, only_adds)
        if outer and inherited is not ABSENT and is_followed(package_of(cls)):
            reads.guard((id(x), type), reads.name_of(x), functools.partial(type, x))
        if type(inherited) is property and _followed_function(inherited.fget):
            return self._await(inherited.fget)
        if hasattr(type(inherited), "__set__"):
            return self._by_descriptor(x, name, inherited, only_adds)
        if _has_own_dict(x):
            fixed = not is_followed(package_of(x if is_module(x) else cls)) and name not in vars(x)
            guarded = outer and not fixed
            in_instance = (
                reads.own_attribute(x, name, only_adds) if guarded else vars(x).get(name, ABSENT)
            )
            if in_instance is not ABSENT:
                return in_instance
        if inherited is not ABSENT:
            return self._bound(inherited, x)
        missing = vars(x).get("__getattr__") if is_module(x) else in_class(cls, "__getattr__")
        if _followed_function(missing):
            return self._await(missing)
        if missing is ABSENT or missing is None:
            return UNKNOWN if _has_own_dict(x) else self._use(x)
        return reads.repeated(x, name) if outer else self._use(x)

    def inherited(self, step: Step) -> None:
        _, cls, x = self._pop(3)
        known = cls is not UNKNOWN and x is not UNKNOWN
        self._push(self._inherited(cls, x, step.argument) if known else self._use(cls, x), step, 3)

    def _inherited(self, cls: type, x: Any, name: str) -> Any:
        """An attribute of `super(cls, x)`."""
        bases = (x if issubclass(type(x), type) and cls in x.__mro__ else type(x)).__mro__
        for base in bases[bases.index(cls) + 1 :]:
            found = self.reads.class_attribute(base, name)
            if name in vars(base):
                if type(found) is property and _followed_function(found.fget):
                    return self._await(found.fget)
                return self._bound(found, x)
        return UNKNOWN

    def _of_class(self, cls: type, name: str, only_adds: bool) -> Any:
        found = self.reads.class_attribute(cls, name, only_adds)
        if name == "__dict__":
            self.reads.unknown_attribute(None, cls)
        if found is ABSENT:  # the metaclass may have it
            return self._use(self.reads.class_attribute(type(cls), name))
        if type(found) in (staticmethod, classmethod) or not hasattr(type(found), "__get__"):
            return self._bound(found, cls)
        return found if callable(found) else self._use(found)

    def _by_descriptor(self, x: Any, name: str, descriptor: Any, only_adds: bool) -> Any:
        if _followed_function(in_class(type(descriptor), "__get__")):
            return self._use(x, descriptor)
        if self.reads.is_outer(x):
            return self.reads.repeated(x, name, only_adds)
        plain = type(descriptor) is types.MemberDescriptorType or name == "__dict__"
        return getattr(x, name, UNKNOWN) if plain else self._use(x)

    def _bound(self, found: Any, x: Any) -> Any:
        """What a class's attribute is when it is got from `x`."""
        if type(found) is staticmethod:
            return found.__func__
        if type(found) is classmethod:
            return types.MethodType(found.__func__, x if issubclass(type(x), type) else type(x))
        if not hasattr(type(found), "__get__"):
            return found
        return types.MethodType(found, x) if callable(found) else self._use(found, x)

    def store_attribute(self, step: Step) -> None:
        value, x = self._pop(2)
        self._store_attribute(x, step.argument, value)

    def _store_attribute(self, x: Any, name: str, value: Any) -> None:
        if x is UNKNOWN or name == "__dict__":
            self._use(value)
        elif issubclass(type(x), type):
            self.reads.written(x, name)
        elif in_class(type(x), name) is ABSENT and _has_own_dict(x) and self.reads.is_outer(x):
            self.reads.written(vars(x), name)

    # Items

    def subscript(self, step: Step) -> None:
        x, key = self._pop(2)
        cls, reads = type(x), self.reads
        method = in_class(cls, "__getitem__")
        if _followed_function(method):
            self._push(self._await(method))
        elif method is dict.__getitem__ and _is_plain(key):
            found = self._item(x, key, step.only_adds)
            self._push(self._use(x) if found is ABSENT and cls is not dict else found)
        elif cls in (list, tuple) and type(key) is int and -len(x) <= key < len(x):
            if cls is list and reads.is_outer(x):
                reads.elements(x, step.only_adds)
            self._push(x[key])
        else:
            self._push(self._use(x, key))

    def _item(self, x: dict[Any, Any], key: Any, only_adds: bool = False) -> Any:
        if not self.reads.is_outer(x):
            return dict.get(x, key, ABSENT)
        return self.reads.item(x, key, self.reads.name_of(x, key), only_adds)

    def contains(self, step: Step) -> None:
        key, x = self._pop(2)
        if in_class(type(x), "__contains__") is dict.__contains__ and _is_plain(key):
            self._item(x, key)
        elif not _followed_function(in_class(type(x), "__contains__")):
            self._use(key, x)
        self._push(UNKNOWN)

    def store_item(self, step: Step) -> None:
        value, x, key = self._pop(3)
        if type(x) is dict and _is_plain(key) and self.reads.is_outer(x):
            self.reads.written(x, key)
        elif type(x) is not dict and (type(x), type(key)) != (list, int):
            self._use(value, key)

    # Calls

    def keywords(self, step: Step) -> None:
        self._has_keywords = True

    def call(self, step: Step) -> None:
        names = step.name == "CALL_KW"
        self._has_keywords |= names
        given = [x for x in self._pop(step.argument + 2 + names) if x is not _NULL]
        self._push(self._called(given[0], given[1 : len(given) - names]))
        self._has_keywords = False

    def _can_repeat(self, f: Any, args: list[Any]) -> bool:
        if type(f) is Cache:
            if not (self.reads.is_outer(f) and f.cache_parameters()["maxsize"] != 0):
                return False
        elif not any(f is question for question in _QUESTIONS):
            return False
        return not self._has_keywords and all(_is_plain(x) or self.reads.is_outer(x) for x in args)

    def _await(self, f: Any) -> Any:
        self.awaited = None if f.__code__.co_flags & _RESUMED else f.__code__
        return UNKNOWN

    def _called(self, f: Any, args: list[Any]) -> Any:
        if type(f) is types.MethodType:
            return self._called(f.__func__, [f.__self__, *args])
        if _followed_function(f):  # its own frame shows what it reads of its arguments
            return self._await(f)
        if f is UNKNOWN or (type(f) is types.FunctionType and f not in _QUESTIONS):
            return self._use(f, *args)
        if _followed_function(method := in_class(type(f), "__call__")) and type(f) is not type:
            return self._await(method)
        if (
            self._can_repeat(f, args)
            and (found := self.reads.answer(f, args)) is not NotImplemented
        ):
            return found
        if type(f) in _BUILT_IN and (follow := _CALLS.get(f)):
            found = follow(self, *args)
            if found is not NotImplemented:
                return found
        if f is str.format and args and type(args[0]) is str:
            self.reads.fetched(*re.findall(r"\.(\w+)", args[0]))
        if type(f) is types.MethodDescriptorType and f in _GROWING:
            if self.reads.is_outer(args[0]):
                self.reads.elements(args[0], only_adds=True)
            return self._use(*args[1:]) if f.__name__ == "extend" else UNKNOWN
        return self._use(f, *args)

    def _getattr(self, x: Any = UNKNOWN, name: Any = UNKNOWN, *default: Any) -> Any:
        self._use(*default)
        if type(name) is str:
            return self._attribute(x, name)
        self._use(x)
        self.reads.unknown_attribute(None, x)
        return UNKNOWN

    def _hasattr(self, *args: Any) -> Any:
        self._getattr(*args)
        self.awaited = None
        return UNKNOWN

    def _setattr(self, x: Any, name: Any, value: Any) -> Any:
        if type(name) is not str:
            return NotImplemented
        self._store_attribute(x, name, value)
        return UNKNOWN

    def _get(self, x: Any, key: Any = UNKNOWN, default: Any = None) -> Any:
        if not (issubclass(type(x), dict) and _is_plain(key)):
            return NotImplemented
        return default if (found := self._item(x, key)) is ABSENT else found

    def _type(self, x: Any = UNKNOWN, *rest: Any) -> Any:
        if not rest and (x is UNKNOWN or type(x) is Late):
            self.reads.typed.append(x)
        return self._use(x, *rest) if rest or x is UNKNOWN else type(x)

    def _len(self, x: Any = UNKNOWN) -> Any:
        return self._sized(x, "__len__")

    def _vars(self, x: Any = UNKNOWN) -> Any:
        if x is UNKNOWN or issubclass(type(x), type) or not _has_own_dict(x):
            return self._getattr(x)
        outer = self.reads.is_outer(x) or is_module(x)
        return self.reads.reached(vars(x), self.reads.name_of(x)) if outer else vars(x)

    def _super(self, *args: Any) -> Any:
        first = self.frame.f_locals.get(self.code.co_varnames[0]) if self.code.co_argcount else None
        given = args or (self.frame.f_locals.get("__class__", UNKNOWN), first)
        known = len(given) == 2 and not any(x is UNKNOWN or x is None for x in given)
        return super(*given) if known else self._use(first, type(first), *args)


def _has_own_dict(x: Any) -> bool:
    return type(x).__dictoffset__ != 0 or issubclass(type(x), threading.local)


_RESUMED = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType, type)
_CALLS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((isinstance, issubclass, callable, id), lambda reader, *args: UNKNOWN),
    getattr: Reader._getattr,
    hasattr: Reader._hasattr,
    setattr: Reader._setattr,
    dict.get: Reader._get,
    type: Reader._type,
    len: Reader._len,
    vars: Reader._vars,
    super: Reader._super,
    __import__: lambda reader, *args: reader._use(*sys.modules.values()),
    operator.attrgetter: lambda reader, *paths: reader.reads.fetched(*paths) or UNKNOWN,
    globals: lambda reader: reader.reads.reached(reader.frame.f_globals, "globals()"),
}
_FOLLOWERS: dict[str, Callable[[Reader, Step], None]] = {
    "PUSH_NULL": lambda reader, step: reader.stack.append(_NULL),
    "LOAD_CLOSURE": lambda reader, step: reader.stack.append(UNKNOWN),
    "POP_TOP": Reader.pop_only,
    "STORE_FAST": Reader.pop_only,
    "LOAD_FAST": Reader.load_local,
    "TO_BOOL": Reader.truth,
    "UNARY_NOT": Reader.truth,
    "KW_NAMES": Reader.keywords,
    "LOAD_SUPER_ATTR": Reader.inherited,
    "IS_OP": Reader.identity,
    "COPY": Reader.copy,
    "SWAP": Reader.swap,
    "BUILD_TUPLE": Reader.pack,
    "LOAD_GLOBAL": Reader.variable,
    "LOAD_NAME": Reader.variable,
    "STORE_GLOBAL": Reader.store_variable,
    "LOAD_DEREF": Reader.load_cell,
    "STORE_DEREF": Reader.store_cell,
    "IMPORT_NAME": Reader.import_module,
    "IMPORT_FROM": Reader.import_from,
    "LOAD_ATTR": Reader.attribute,
    "LOAD_METHOD": Reader.attribute,
    "STORE_ATTR": Reader.store_attribute,
    "BINARY_SUBSCR": Reader.subscript,
    "CONTAINS_OP": Reader.contains,
    "STORE_SUBSCR": Reader.store_item,
    "CALL": Reader.call,
    "CALL_KW": Reader.call,
}

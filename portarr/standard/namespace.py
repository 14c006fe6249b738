"""The array-API namespace of stand-ins."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from portarr.dispatch import routes
from portarr.dispatch.arrays import as_array
from portarr.dispatch.backend import Wrapper
from portarr.dispatch.dtypes import DTYPES
from portarr.dispatch.interpreter import Site, Traced, current, each_array, site_of
from portarr.dispatch.namespace import SPECIAL, namespace_of, place_on
from portarr.dispatch.registry import find_backend
from portarr.dispatch.watching import run_ours
from portarr.errors import PortarrError
from portarr.standard import fft, linalg, sorting  # noqa: F401  (they list their functions)
from portarr.standard.constants import is_constant, real
from portarr.standard.creation import ON_A_SITE
from portarr.standard.dtypes import Dtypes
from portarr.standard.elementwise import ELEMENTWISE
from portarr.standard.manipulation import broadcast_shapes
from portarr.standard.operands import COMPLEX_KIND, FLOAT_KIND, FUNCTIONS, INT_KIND, default_dtype

VERSION = "2025.12"
_CONSTANTS = {"e": math.e, "inf": math.inf, "nan": math.nan, "pi": math.pi, "newaxis": None}


def _lenient() -> bool:
    innermost = current.get()
    return innermost is None or innermost.lenient


class Namespace:
    """The standard's functions, for the stand-ins of one backend. Every result is a stand-in.

    On the tape it also has the library's other names, which take constants.
    """

    __array_api_version__ = VERSION

    def __init__(self, stand_ins: Wrapper, prefix: str = "") -> None:
        self._stand_ins, self._prefix = stand_ins, prefix
        self.__name__ = f"portarr.stand_ins.{stand_ins.inner.name}.{prefix}".rstrip(".")
        for functions, adapt in ((FUNCTIONS, self._lifting), (ON_A_SITE, self._siting)):
            for name, function in functions.items():
                if name.startswith(prefix) and "." not in (short := name.removeprefix(prefix)):
                    setattr(self, short, adapt(name, function))
        if prefix:
            return
        self.linalg, self.fft = Namespace(stand_ins, "linalg."), Namespace(stand_ins, "fft.")
        self.special = Namespace(stand_ins, "special.")
        for name, function in SPECIAL.items():
            setattr(self.special, name, self._lifting(f"special.{name}", function))
        questions = Dtypes(stand_ins.inner)
        for name in ("result_type", "can_cast", "isdtype", "finfo", "iinfo"):
            setattr(self, name, getattr(questions, name))
        vars(self).update(_CONSTANTS, broadcast_shapes=broadcast_shapes)

    def __repr__(self) -> str:
        return f"<namespace of the stand-ins for {self._stand_ins.inner.name}>"

    def __array_namespace_info__(self) -> "Info":
        return Info(self._stand_ins)

    def __getattr__(self, name: str) -> Any:
        if name in DTYPES and not self._prefix:
            return self._stand_ins.dtype(name)
        if name.startswith("_") or not _lenient():
            raise AttributeError(
                f"the array API standard has no {self._prefix}{name}; here only its functions and "
                "portarr's own, such as portarr.einsum, can take these arrays"
            )
        found = self._library(name)
        is_function = callable(found) and not isinstance(found, type)
        return functools.partial(self._beyond, name) if is_function else found

    def _library(self, name: str) -> Any:
        xp = namespace_of(self._stand_ins.inner)
        return getattr(getattr(xp, self._prefix[:-1]) if self._prefix else xp, name)

    def _beyond(self, name: str, /, *args: Any, **options: Any) -> Any:
        """A call that only the library can answer."""
        if not is_constant([args, *options.values()]):
            innermost: Any = current.get()
            raise innermost.foreign(self._prefix + name)
        return self._library(name)(*real(args), **{k: real(v) for k, v in options.items()})

    def _lifting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        lift = self._stand_ins.lift
        takes_numbers = name in (*ELEMENTWISE, *ON_A_SITE, "clip") or name.startswith("special.")

        def with_first_lifted(args: Sequence[Any]) -> Sequence[Any]:
            """A real array is lifted, so that a view of it is known for the caller's."""
            given = args if takes_numbers or not args else (as_array(args[0]), *args[1:])
            if given and find_backend(given[0]) is self._stand_ins.inner:
                return lift(given[0]).borrowed(), *given[1:]
            return given

        @functools.wraps(function)
        def lifted(*args: Any, **options: Any) -> Any:
            if routes.traps and (trap := routes.trap()):
                return trap.call(name, lifted, *args, **options)
            try:
                given = args if args and isinstance(args[0], Traced) else with_first_lifted(args)
                y = run_ours(function, *given, **options)
            except (TypeError, AttributeError) as error:
                return self._not_standard(name, function, args, options, error)
            return y if isinstance(y, Traced) else each_array(lift, y)

        return lifted

    def _not_standard(self, name: str, function: Any, args: Any, options: Any, error: Any) -> Any:
        """On the tape, constants may be given any arguments that their library takes."""
        if _lenient() and is_constant([args, *options.values()]):
            return self._beyond(name.removeprefix(self._prefix), *args, **options)
        innermost = current.get()
        if innermost is not None and not isinstance(error, PortarrError):
            try:
                inspect.signature(function).bind(*args, **options)
            except TypeError:
                raise innermost.foreign(f"{name}, with arguments beyond the standard's,") from error
        raise error

    def _siting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def sited(*args: Any, device: Any = None, **options: Any) -> Any:
            first = args[0] if args and name == "asarray" and find_backend(args[0]) else None
            return function(self._site(device, first), *args, **options)

        site, *parameters = inspect.signature(function).parameters.values()
        device = site.replace(name="device", kind=site.KEYWORD_ONLY, default=None, annotation=Any)
        vars(sited)["__signature__"] = inspect.Signature([*parameters, device])
        sited.__name__ = function.__name__
        return self._lifting(name, sited)

    def _site(self, device: Any, beside: Any = None) -> Site:
        backend, innermost = self._stand_ins.inner, current.get()
        if device is None and beside is not None and site_of(beside).backend is backend:
            return site_of(beside)
        inside = innermost is not None and innermost.backend is backend
        # MLX's devices raise when compared with None.
        if innermost and inside and (device is None or _is_on(device, innermost.site)):
            return innermost.site
        return Site(backend, place_on(backend, "" if device is None else device))


class Info:
    """The standard's inspection functions."""

    def __init__(self, stand_ins: Wrapper) -> None:
        self._backend, self._xp = stand_ins.inner, stand_ins.xp

    def capabilities(self) -> dict[str, Any]:
        known = _lenient()
        return {"boolean indexing": known, "data-dependent shapes": known, "max dimensions": 32}

    def default_device(self) -> Any:
        return self._backend.native_device(self._xp._site(None).place)

    def devices(self) -> tuple[Any, ...]:
        return tuple(self._backend.devices().values())

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        kinds = {"real floating": FLOAT_KIND, "complex floating": COMPLEX_KIND}
        kinds |= {"integral": INT_KIND, "indexing": INT_KIND}
        site = self._xp._site(device)
        return {key: self._backend.dtype(default_dtype(site, kind)) for key, kind in kinds.items()}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        names = sorted(self._xp._site(device).dtypes & DTYPES - {"float16", "bfloat16"})
        dtypes = {name: self._backend.dtype(name) for name in names}
        return {k: v for k, v in dtypes.items() if kind is None or self._xp.isdtype(v, kind)}


def _is_on(device: Any, site: Site) -> bool:
    return site.place is not None and bool(device == site.backend.native_device(site.place))

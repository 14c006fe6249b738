"""The standard's functions that answer questions about dtypes."""

from typing import Any

import ml_dtypes
import numpy as np

from portarr.dispatch.backend import Backend
from portarr.dispatch.dtypes import HALF, host_dtype, promote, real_part, spell
from portarr.dispatch.interpreter import Site, Traced, type_of
from portarr.dispatch.registry import find_backend
from portarr.standard.operands import BOOL_KIND, SCALARS, common_dtype, from_python, kind_of_number

_FLOAT_LIMITS = ("eps", "max", "min", "smallest_normal", "tiny")


class Dtypes:
    """The standard's questions about dtypes, answered with one backend's."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def result_type(self, *arrays_and_dtypes: Any) -> Any:
        values = [v.item() if isinstance(v, np.generic) else v for v in arrays_and_dtypes]
        kind = max((kind_of_number(v) for v in values if type(v) in SCALARS), default=BOOL_KIND)
        names = [_name(v) for v in values if type(v) not in SCALARS]
        like = next((v for v in values if find_backend(v)), None)
        like = from_python(Site(self.backend, None), False) if like is None else like
        return self.backend.dtype(common_dtype(names or ["bool"], kind, like))

    def can_cast(self, from_: Any, to: Any, /) -> bool:
        have, wanted = _name(from_), spell(to)
        exact = bool(np.can_cast(host_dtype(have), host_dtype(wanted)))
        return exact and promote(have, wanted) == wanted

    def isdtype(self, dtype: Any, kind: Any) -> bool:
        if isinstance(kind, tuple):
            return any(self.isdtype(dtype, one) for one in kind)
        name = spell(dtype)
        if not isinstance(kind, str):
            return name == spell(kind)
        return np.isdtype(np.dtype("float16" if name in HALF else name), kind)

    def finfo(self, type: Any, /) -> "Limits":
        name = real_part(_name(type))
        info = ml_dtypes.finfo(host_dtype(name))
        numbers = {key: float(getattr(info, key)) for key in _FLOAT_LIMITS}
        return Limits(info, bits=info.bits, dtype=self.backend.dtype(name), **numbers)

    def iinfo(self, type: Any, /) -> "Limits":
        info = np.iinfo(host_dtype(_name(type)))
        return Limits(info, dtype=self.backend.dtype(_name(type)))


class Limits:
    """NumPy's `finfo` or `iinfo`, with Python's numbers and a backend's dtype."""

    def __init__(self, info: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _info=info)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_info"), name)  # `copy` asks before it is set


def _name(value: Any) -> str:
    is_array = isinstance(value, Traced) or find_backend(value)
    return type_of(value).dtype if is_array else spell(value)

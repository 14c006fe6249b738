"""Everything that portarr raises or warns on purpose."""

import sys
import warnings
from types import FrameType


class PortarrError(Exception):
    """Base of every error raised on purpose. Each is also a `ValueError` or a `TypeError`."""


class ArgumentError(PortarrError, ValueError):
    """An argument has the right type and a wrong value or shape."""


class ArgumentTypeError(PortarrError, TypeError):
    """An argument has the wrong type or dtype."""


class DeviceError(PortarrError, ValueError):
    """A device is absent, arrays are on different devices, or an array cannot move."""


class PluginError(DeviceError):
    """A backend's extension is installed but cannot be used."""

    @classmethod
    def caused_by(cls, what: str, error: Exception) -> "PluginError":
        return cls(f"{what} ({type(error).__name__}: {error}); repair or uninstall it")


class TreeError(PortarrError, ValueError):
    """Trees do not match, or one cannot be walked."""


class TieError(TreeError):
    """One array at several paths was given values that cannot be reconciled."""


class FallbackError(PortarrError, ValueError):
    """An operation would take its generic route inside `strict()`."""


class GradientError(PortarrError, TypeError, ValueError):
    """A gradient cannot be taken, or would be silently wrong."""


class TraceError(PortarrError, TypeError):
    """A function does something that `compile` or `vmap` cannot follow."""


class NanError(PortarrError, FloatingPointError, ValueError):
    """Inside `trap_nans()`, a call made a NaN from arguments that had none."""


class CheckpointError(PortarrError, ValueError):
    """A checkpoint cannot be read, or does not fit the tree that it should fill."""


class PortarrWarning(UserWarning):
    """Base of every warning."""


class PrecisionWarning(PortarrWarning):
    """Arrays were narrowed because their new device lacks their dtype."""


class LeftBehindWarning(PortarrWarning):
    """A value in a tree could be seen but not replaced or stored."""


class OverlapWarning(PortarrWarning):
    """A move separated arrays that shared memory."""


class LeftBehindError(TreeError, LeftBehindWarning):
    """What `LeftBehindWarning` becomes inside `strict()`."""


_modules: set[str] = set()
"""The names of those of portarr's modules that have been met on a stack."""


def is_portarr(frame: FrameType) -> bool:
    """Whether a frame runs code of portarr's own, or of a built-in extension."""
    name = str(frame.f_globals.get("__name__"))
    if name.partition(".")[0] in ("portarr", "portarr_ext"):
        _modules.add(name)
    return name in _modules


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame outside portarr, and how far above the calling function it is."""
    frame, distance = sys._getframe(1), 0
    while frame.f_globals.get("__name__") in _modules or is_portarr(frame):
        if (caller := frame.f_back) is None:
            break
        frame, distance = caller, distance + 1
    return frame, distance


def warn(warning: PortarrWarning) -> None:
    """Warn at the user's line, however deep inside portarr the cause was found."""
    warnings.warn(warning, stacklevel=user_frame()[1] + 1)

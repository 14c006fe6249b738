"""The suite that any portarr backend can run, and test helpers for library authors."""

from portarr_conformance.compare import assert_close

__all__ = ["assert_close"]

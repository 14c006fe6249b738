from portarr.fusion.fuse import fuse

__all__ = ["fuse"]

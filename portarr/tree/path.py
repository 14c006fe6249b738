"""Where a value is in a tree."""

from typing import Any, Self


class Path(str):
    """A string such as `layers.0.weight`, whose `keys` are `("layers", 0, "weight")`."""

    keys: tuple[Any, ...]

    def __new__(cls, keys: tuple[Any, ...] = ()) -> Self:
        path = super().__new__(cls, ".".join(map(str, keys)))
        path.keys = keys
        return path

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.keys,)


def quoted(path: str) -> str:
    """A path as an error message shows it."""
    return repr(str(path)) if path else "the root"


def listed(items: list[str], separator: str = ", ", most: int = 20) -> str:
    """Paths or problems as a message lists them."""
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more

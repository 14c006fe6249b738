"""The shapes of MiniLM-L6's parameters: 103 arrays, 22.7 million elements."""

WIDTH, HIDDEN = 384, 1536


def minilm() -> dict[str, tuple[int, ...]]:
    """Each parameter's shape, by name."""
    tables = {"words": 30522, "positions": 512, "types": 2}
    shapes: dict[str, tuple[int, ...]] = {name: (rows, WIDTH) for name, rows in tables.items()}
    layer = dict.fromkeys(("query", "key", "value", "output"), (WIDTH, WIDTH))
    block = layer | {"norm1": (WIDTH,), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    block["norm2"] = (WIDTH,)
    modules = {f"layers.{n}.{name}": shape for n in range(6) for name, shape in block.items()}
    for name, shape in {"norm": (WIDTH,), **modules, "pooler": (WIDTH, WIDTH)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes

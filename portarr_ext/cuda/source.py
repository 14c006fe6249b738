"""Putting a kernel's source together from the files in `kernels/`."""

import functools
from collections.abc import Iterable
from importlib.resources import files

from portarr.plugin import HALF, wide_dtype

C_TYPES = {
    "bool": "bool",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
}
_HEADERS = {"float16": "cuda_fp16.h", "bfloat16": "cuda_bf16.h"}


def assemble(dtypes: Iterable[str], defines: dict[str, object], *parts: str) -> str:
    """The files named by `parts`, after the headers that `dtypes` need and these definitions."""
    lines = [f"#include <{_HEADERS[dtype]}>" for dtype in sorted(HALF.intersection(dtypes))]
    for name, value in defines.items():
        lines.append(
            f"typedef {C_TYPES[value]} {name};" if value in C_TYPES else f"#define {name} {value}"
        )
    folder = files(__package__) / "kernels"
    return "\n".join([*lines, *((folder / f"{p}.cuh").read_text() for p in ("common", *parts))])


@functools.cache
def typed(dtype: str, *parts: str, **defines: object) -> str:
    """The files named by `parts`, with `T` as `dtype` and `F` as what that accumulates in."""
    return assemble([dtype], {"T": dtype, "F": wide_dtype(dtype), **defines}, *parts)

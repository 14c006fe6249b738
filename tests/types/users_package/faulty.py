"""Each line has a fault. `--strict` reports an `ignore` that has no such error to hide."""

from typing import Any

import mlx.core as mx
from numpy.typing import NDArray

import portarr as pa

from .correct import Model, double, hinge, loss, standardised  # noqa: TID252


def namespaces(x: mx.array, host: NDArray[Any], unknown: Any) -> None:
    xp = pa.namespace(x)
    xp.summ(x)  # type: ignore[attr-defined]
    xp.linalg.norm(x)  # type: ignore[attr-defined]
    xp.fft.fft2(x)  # type: ignore[attr-defined]
    xp.sum(x, dim=0)  # type: ignore[call-arg]
    xp.sum(x, axis=0.5)  # type: ignore[arg-type]
    xp.add(x)  # type: ignore[call-arg]
    host = xp.sin(x)  # type: ignore[assignment]
    pa.namespace(host).summ(host)  # type: ignore[attr-defined]
    pa.namespace(unknown).summ(unknown)  # type: ignore[attr-defined]


def transformations(model: Model, x: mx.array) -> None:
    standardised(x, axis="rows")  # type: ignore[arg-type]
    model.apply(x, scales=2.0)  # type: ignore[call-arg]
    model.norm()  # type: ignore[call-arg]
    pa.vmap(loss)(model)  # type: ignore[call-arg]
    pa.remat(loss)(x, x)  # type: ignore[arg-type]
    pa.value_and_grad(loss)(x, x)  # type: ignore[arg-type]
    pa.value_and_grad(loss)(model, x, wait=1.0)  # type: ignore[call-arg]
    hinge(x, margin="wide")  # type: ignore[arg-type]
    double(x, 3)  # type: ignore[call-arg]

"""Code that must draw no error, and whose types must flow."""

from dataclasses import dataclass
from typing import Any, Self, TypeVar, assert_type

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike, NDArray

import portarr as pa

A = TypeVar("A")


class Tensor:
    """As much of torch's as matters here. Its own annotations take half a minute to read."""

    shape: tuple[int, ...]

    def detach(self) -> "Tensor":
        return self


class Parameter(Tensor):
    pass


@pa.compile
def standardised(x: A, axis: int = -1) -> A:
    xp = pa.namespace(x)
    centred = xp.subtract(x, xp.mean(x, axis=axis, keepdims=True))
    return xp.divide(centred, xp.linalg.vector_norm(centred, axis=axis, keepdims=True))


def on_numpy(x: np.ndarray[tuple[int], np.dtype[np.float32]]) -> NDArray[np.bool_]:
    xp = pa.namespace(x, None, 2.0)
    square: np.ndarray[tuple[int, int], np.dtype[np.float32]] = xp.reshape(x, (2, -1))
    values, vectors = xp.linalg.eigh(square)
    spectrum = xp.fft.rfft(vectors @ values, n=np.int64(4))
    return xp.abs(spectrum) > xp.finfo(xp.float32).eps + float(xp.sum(xp.ones(x.shape)))


def namespaces(
    x: mx.array,
    w: Parameter,
    bias: Tensor | None,
    parts: list[mx.array],
    unknown: Any,
    like: ArrayLike,
) -> None:
    assert_type(pa.namespace(x, unknown).linalg.svd(x).S, mx.array)
    assert_type(pa.namespace(parts).stack(parts), mx.array)
    assert_type(pa.namespace(*parts), pa.Namespace[mx.array])
    assert_type(pa.namespace(w).sin(w), Tensor)
    assert_type(pa.special.xlogy(2.0, y=x), mx.array)
    assert_type(pa.namespace(bias, w), pa.Namespace[Tensor])
    assert_type(pa.namespace(2.0, [[1, 2]]), pa.Namespace[NDArray[Any]])
    assert_type(pa.namespace(2.0, x), pa.Namespace[Any])
    assert_type(pa.namespace(unknown), pa.Namespace[Any])
    assert_type(pa.namespace(like), pa.Namespace[Any])


@dataclass
class Model:
    w: mx.array

    @pa.compile
    def apply(self, x: A, scale: float = 1.0) -> A:
        return pa.namespace(x).multiply(x, scale)

    @pa.compile
    def halved(self) -> Self:
        return type(self)(self.w / 2)

    @classmethod
    @pa.compile
    def like(cls, x: mx.array) -> Self:
        return cls(x)

    @staticmethod
    @pa.compile
    def norm(x: mx.array) -> mx.array:
        return pa.namespace(x).linalg.vector_norm(x)


class Wider(Model):
    @pa.compile
    def apply(self, x: A, scale: float = 2.0) -> A:
        return super().apply(x, scale)


def loss(model: Model, x: mx.array, *, weight: float = 1.0) -> mx.array:
    return weight * pa.namespace(x).sum(model.w * x)


def loss_and_count(model: Model) -> tuple[mx.array, int]:
    return model.w.sum(), model.w.size


@pa.fuse
def hinge(xp: pa.Namespace[A], x: A, margin: float = 1.0) -> A:
    return xp.maximum(x, margin)


@pa.op
def double(x: A, *, times: int = 2) -> A:
    return pa.namespace(x).multiply(x, times)


def transformations(model: Model, x: mx.array, t: Tensor) -> None:
    assert_type(standardised(x, axis=0), mx.array)
    assert_type(pa.vmap(pa.remat(standardised))(t), Tensor)
    assert_type(hinge(t, margin=0.5), Tensor)
    assert_type(double(x, times=3), mx.array)
    assert_type(model.apply(t, scale=2.0), Tensor)
    assert_type(Wider.like(x).halved(), Wider)
    assert_type(model.norm(x), mx.array)
    step = pa.compile(pa.vmap(pa.value_and_grad(loss), in_axes=(None, 0)))
    assert_type(step(model, x, weight=2.0), tuple[mx.array, Model])
    counted = pa.value_and_grad(loss_and_count, has_aux=True)(model)
    assert_type(counted, tuple[tuple[mx.array, int], Model])
    print(step.program(model, x), pa.compile(model.apply).program(x))
    print(pa.compile(lambda x: x * 2).program(x), pa.value_and_grad(lambda x: x.sum())(x))

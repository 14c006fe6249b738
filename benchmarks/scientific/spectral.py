"""Loops of short Fourier transforms: spectral methods for three equations, and a loop of sorts."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np

import portarr as pa
from benchmarks.harness import Work
from benchmarks.workloads import Workload, by_hand, called, normal

Step = Callable[..., Any]


def _burgers(xp: Any, u: Any, k: Any) -> Any:
    """A midpoint step of the viscous Burgers equation, with derivatives from the spectrum."""

    def slope(u: Any) -> Any:
        return xp.fft.irfft(-0.5j * k * xp.fft.rfft(u * u) - 0.01 * k * k * xp.fft.rfft(u))

    return u + 1e-3 * slope(u + 5e-4 * slope(u))


def _schrodinger(xp: Any, psi: Any, drift: Any) -> Any:
    """A split step of the cubic Schrödinger equation."""
    psi = psi * xp.exp(1e-3j * (psi.real**2 + psi.imag**2))
    return xp.fft.ifft(drift * xp.fft.fft(psi))


def _vorticity(xp: Any, w: Any, kx: Any, ky: Any, inverse: Any) -> Any:
    """An Euler step of the spectrum of a plane flow's vorticity."""
    stream = w * inverse
    spectra = 1j * ky * stream, -1j * kx * stream, 1j * kx * w, 1j * ky * w
    u, v, wx, wy = map(xp.fft.irfftn, spectra)
    return w - 1e-3 * (xp.fft.rfftn(u * wx + v * wy) + 0.01 * (kx * kx + ky * ky) * w)


def _onto_simplex(xp: Any, x: Any, target: Any, counts: Any) -> Any:
    """A step of projected descent, in which each row stays a probability vector."""
    y = x - 0.01 * (x - target)
    shifts = (xp.cumulative_sum(-xp.sort(-y), axis=-1) - 1) / counts
    return xp.clip(y - xp.max(shifts, axis=-1, keepdims=True), 0, None)


def _as_real(xp: Any, y: Any) -> Any:
    return xp.stack([y.real, y.imag]) if "complex" in str(y.dtype) else y


def _looped(name: str, step: Step, count: int, device: str, *args: Any) -> Workload:
    def ours(first: Any, *rest: Any) -> Any:
        xp = pa.namespace(first)
        return _as_real(
            xp, pa.scan(lambda x, _: (step(xp, x, *rest), None), first, length=count)[0]
        )

    def in_jax() -> Work:
        jax = import_module("jax")

        def run(first: Any, *rest: Any) -> Any:
            last = jax.lax.fori_loop(0, count, lambda _, x: step(jax.numpy, x, *rest), first)
            return _as_real(jax.numpy, last)

        return by_hand("jax").call(run, *args)

    def in_torch() -> Work:
        xp = import_module("array_api_compat.torch")
        once = import_module("torch").compile(lambda *given: step(xp, *given))

        def run(x: Any, *rest: Any) -> Any:
            for _ in range(count):
                x = once(x, *rest)
            return _as_real(xp, x)

        return by_hand("torch").call(run, "cpu", *args)

    peers = {"jax.jit": in_jax, "torch.compile": in_torch}
    return Workload(f"{name}, {count} steps", called(ours, device, *args), peers, 1.0)


def workloads(device: str) -> Iterator[Workload]:
    x = np.linspace(0, 2 * np.pi, 512, endpoint=False, dtype=np.float32)
    k = np.arange(257, dtype=np.float32)
    yield _looped("spectral Burgers equation, 512 points", _burgers, 500, device, np.sin(x), k)

    waves = np.exp(1j * np.linspace(0, 6 * np.pi, 1000)) / np.cosh(np.linspace(-10, 10, 1000))
    drift = np.exp(-5e-5j * np.fft.fftfreq(1000, 1e-3) ** 2)
    fields = (z.astype(np.complex64) for z in (waves, drift))
    yield _looped(
        "split-step Schrödinger equation, 1,000 points", _schrodinger, 500, device, *fields
    )

    kx, ky = np.fft.fftfreq(64, 1 / 64).astype(np.float32)[:, None], k[:33]
    inverse = 1 / np.maximum(kx * kx + ky * ky, 1)
    w = (np.fft.rfftn(normal((64, 64))[0]) * inverse * 10).astype(np.complex64)
    yield _looped("spectral plane flow, 64 × 64", _vorticity, 100, device, w, kx, ky, inverse)

    rows = *normal((16, 100), (16, 100), scale=0.1), k[1:101]
    yield _looped("descent on simplices by sorting, 16 × 100", _onto_simplex, 200, device, *rows)

"""JAX's arrays, tracers and devices."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from portarr.plugin import DTYPES, FLOAT8, Array, Backend, Host, NodeKind, host_dtype
from portarr_ext.cuda import exchange
from portarr_ext.jax import namespace, nodes, pytree

_Tracer = jax.core.Tracer
_WITH_X64 = DTYPES | FLOAT8
_WITHOUT_X64 = _WITH_X64 - {"float64", "complex128", "int64", "uint64"}

# The mesh last seen on each set of devices. A device's name cannot spell one, and JAX mixes arrays
# only if their meshes agree.
_meshes: dict[str, Any] = {}


def _place(devices: Any) -> str:
    """`cpu:1`, or `cpu:0,1` for an array spread over several devices."""
    ids = ",".join(map(str, sorted(device.id for device in devices)))
    return f"{next(iter(devices)).platform}:{ids}"


@functools.lru_cache(256)
def _sharding_place(sharding: Any) -> str:
    return _place(sharding.device_set)


@functools.cache
def _device_place(device: Any) -> str:
    return _place([device])


def _is_key(x: Array) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


@contextlib.contextmanager
def standard_promotion(x: Array) -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class JaxBackend(Backend):
    protocol = 1
    name = "jax"
    array_types = (jax.Array, _Tracer)
    xp = namespace.xp
    composed = namespace.COMPOSED
    composed_for_gradients = ("logaddexp",)
    routes = "portarr_ext.jax.routes"
    signature = attrgetter("__class__", "dtype", "shape", "sharding")
    mutable = False

    def __init__(self) -> None:
        super().__init__()
        pytree.register()

    @property
    def scope(self) -> Any:  # type: ignore[override]
        """A project may forbid broadcasting or mixed dtypes in its own code; portarr's has both."""
        rank, dtype = jax.config.jax_numpy_rank_promotion, jax.config.jax_numpy_dtype_promotion
        return None if rank == "allow" and dtype == "standard" else standard_promotion

    def owns(self, cls: type) -> bool:
        sparse = sys.modules.get("jax.experimental.sparse")
        return super().owns(cls) or (sparse is not None and issubclass(cls, sparse.JAXSparse))

    def node_kind(self, cls: type) -> NodeKind | None:
        return nodes.kind_of(cls)

    def special(self, x: Array) -> str | None:
        if not isinstance(x, self.array_types):
            return "a sparse array (pass its .todense())"
        return "a random key (pass jax.random.key_data(key))" if _is_key(x) else None

    def concrete(self, x: Array) -> bool:
        return not isinstance(x, _Tracer)

    def may_have_gradient(self, x: Array) -> bool:
        return isinstance(x, _Tracer)

    def adds_in_order(self, function: str, x: Array, axes: Sequence[int]) -> bool:
        return False

    def devices(self) -> Mapping[str, Any]:
        found = list(jax.local_devices())
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out
            found += jax.local_devices(backend="cpu")
        return {_device_place(device): device for device in found}

    def parse(self, device: Any) -> str | None:
        if isinstance(device, jax.Device):
            return _device_place(device)
        if not isinstance(device, str):
            return None
        places = self.devices()
        platform, _, ids = device.replace("cuda", "gpu").partition(":")
        if not ids:
            return next((p for p in places if platform in ("", p.partition(":")[0])), None)
        wanted = {f"{platform}:{index}" for index in ids.split(",")}
        return _place([places[p] for p in wanted]) if wanted <= places.keys() else None

    def place(self, x: Array) -> str | None:
        if isinstance(x, _Tracer):
            return None
        if (sharding := getattr(x, "sharding", None)) is None:  # a sparse array
            return self.place(x.data)
        named = isinstance(sharding, jax.NamedSharding)
        if not named and sharding.num_devices == 1:  # such a sharding is slow to compare
            return _device_place(x.device)
        place = _sharding_place(sharding)
        if named:
            _meshes[place] = sharding.mesh
        return place

    def _target(self, place: str) -> Any:
        platform, _, ids = place.partition(":")
        devices = [self.devices()[f"{platform}:{index}"] for index in ids.split(",")]
        if len(devices) == 1:
            return devices[0]
        return jax.NamedSharding(_meshes.get(place) or jax.sharding.Mesh(devices, "all"), jax.P())

    def device_argument(self, x: Array) -> Any:
        place = self.place(x)
        return None if place is None else self._target(place)

    def speed(self, place: str) -> int:
        return 3 if place.startswith("cpu") else 20

    def dtypes(self, place: str) -> frozenset[str]:
        return _WITH_X64 if jax.enable_x64.value else _WITHOUT_X64

    def dtype(self, name: str) -> Any:
        return host_dtype(name)

    def full(self, like: Array, shape: tuple[int, ...], dtype: str, fill: Any) -> Array:
        make = functools.partial(jnp.full, shape, 0 if fill is None else fill, host_dtype(dtype))
        device = self.device_argument(like)
        if device is None:
            return make()
        if not getattr(like, "committed", True):
            # Stay uncommitted as `like` is, or a jit that takes both would compile twice.
            with jax.default_device(device):
                return make()
        return make(device=getattr(like, "sharding", device) if shape == like.shape else device)

    def shares_host(self, place: str) -> bool:
        # Even off the CPU: JAX keeps the host copy of an array, and reads its input late.
        return True

    def to_host(self, x: Array) -> Host:
        return np.asarray(x)

    def from_host(self, host: Host, place: str) -> Array:
        return jax.device_put(host, self._target(place))

    def move(self, x: Array, place: str, dtype: str) -> Array:
        here = self.place(x) in (place, None)
        if dtype != self.dtype_name(x):
            x = x.astype(host_dtype(dtype))
        elif here:
            x = jax.tree.map(jnp.copy, x)
        return x if here else jax.device_put(x, self._target(place), may_alias=False)

    def lend(self, x: Array, packed: bool) -> contextlib.AbstractContextManager[Array]:
        return contextlib.nullcontext(x)

    def receive(
        self, x: Array, source: Backend, place: str, dtype: str, share: bool
    ) -> Array | None:
        if not (place.startswith("gpu") and exchange.on_cuda(x, source)):
            return None
        return exchange.carry(x, source, self, place, dtype, share, packed=True)

    def arrange(self, x: Array, like: Array) -> Array:
        return jax.device_put(x, like.sharding) if self.place(x) == self.place(like) else x

    def modes(self) -> Any:
        config = jax.config
        promotion = config.jax_numpy_dtype_promotion, config.jax_numpy_rank_promotion
        return (
            config.jax_enable_x64,
            config.jax_default_matmul_precision,
            config.jax_default_device,
            *promotion,
        )

    def encode(self, x: Array) -> tuple[str, Array] | None:
        return (str(jax.random.key_impl(x)), jax.random.key_data(x)) if _is_key(x) else None

    def decode(self, tag: str, x: Array) -> Array:
        return jax.random.wrap_key_data(x, impl=tag)

    def synchronize(self, arrays: Sequence[Array]) -> None:
        jax.block_until_ready([x for x in arrays if self.concrete(x)])

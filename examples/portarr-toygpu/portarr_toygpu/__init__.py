"""portarr's backend for toygpu. Every operation and optimiser works with this class alone."""

from collections.abc import Mapping

import toygpu
from portarr.plugin import Backend, Host


class ToyBackend(Backend):
    protocol = 1
    name = "toygpu"
    array_types = (toygpu.Array,)
    xp = toygpu
    composed = ("sort", "argsort")  # not the standard's in toygpu
    routes: str | None = "portarr_toygpu.routes"

    def devices(self) -> Mapping[str, toygpu.Device]:
        return {str(device.index): device for device in toygpu.DEVICES}

    def dtypes(self, place: str) -> frozenset[str]:
        return frozenset(toygpu.DTYPES)

    def shares_host(self, place: str) -> bool:
        return False

    def to_host(self, x: toygpu.Array) -> Host:
        return toygpu.download(x)

    def from_host(self, host: Host, place: str) -> toygpu.Array:
        return toygpu.upload(host, self.devices()[place])


backend = ToyBackend()

"""The host's benchmarks of whole programs, as they are measured on a GPU."""

from collections.abc import Callable
from functools import partial

from benchmarks.programs import PROGRAMS
from benchmarks.workloads import Workload, small_arrays


def _on_gpu(build: Callable[[str], Workload], device: str, toy: bool) -> Workload:
    """It has one size, which a CPU can run. Only those that `jax.jit` also runs have a target."""
    found = build(device)
    if "jax.jit" not in found.peers:
        return found._replace(target=None, beside=())
    peers = {key: peer for key, peer in found.peers.items() if key in ("jax.jit", "torch.compile")}
    return found._replace(peers=peers, target=0.8, beside=("torch.compile",))


SMALL: dict[str, Callable[[str, bool], Workload]] = {
    **{name: partial(_on_gpu, build) for name, (build, _) in PROGRAMS.items()},
    "small-arrays": partial(_on_gpu, small_arrays),
}

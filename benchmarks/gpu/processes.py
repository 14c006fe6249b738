"""Running each contender in a process of its own, so that a crash or a hang costs only its row."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from benchmarks.gpu.contender import Facts

_CACHES = [f"{name}_CACHE_DIR" for name in ("PORTARR", "CUPY", "TORCHINDUCTOR", "TRITON")]
_CACHES += ["CUDA_CACHE_PATH"]
_SETTINGS = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    # Or a float32 peer would compute in fewer bits.
    "NVIDIA_TF32_OVERRIDE": "0",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
}


@dataclass
class Processes:
    toy: bool
    limit: float
    """The seconds that one process may take."""
    folder: Path | None = None
    """Where whole measurements are kept, for a later command to use."""

    def measure(self, name: str, device: str, peer: str = "", twice: bool = False) -> Facts:
        """A contender's facts, from empty caches. "failure" says why some are missing.

        With `twice`, "warm" is the first call of a second process, which finds the caches full.
        """
        label = quote(f"{name} {peer or device}{' toy' * self.toy}", safe=" ")
        file = self.folder and self.folder / f"{label}.json"
        if file and file.exists():
            return json.loads(file.read_text())
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            facts = self._run(caches, name, device, peer)
            if twice and "failure" not in facts:
                again = self._run(caches, name, device, peer, "--first-only")
                facts |= {"warm": again["first"]} if "first" in again else again
        if file and "failure" not in facts:
            file.write_text(json.dumps(facts))
        return facts

    def _run(self, caches: str, *args: str) -> Facts:
        print("measuring", *filter(None, args), file=sys.stderr, flush=True)
        command = [sys.executable, "-m", "benchmarks.gpu.contender", *args, *["--toy"] * self.toy]
        env = os.environ | _SETTINGS | {name: f"{caches}/{name}" for name in _CACHES}
        env["JAX_PLATFORMS"] = "cpu" if self.toy else "cuda,cpu"  # so that it raises with no GPU
        facts: Facts = {}
        with open(Path(caches, "output"), "w+") as output:
            try:
                if code := subprocess.call(command, stdout=output, env=env, timeout=self.limit):
                    facts["failure"] = f"it ended with status {code}"
            except subprocess.TimeoutExpired:
                facts["failure"] = f"it took over {self.limit:g} s"
            output.seek(0)
            for line in output:
                if line.startswith('{"') and line.endswith("}\n"):
                    facts |= json.loads(line)
        return facts

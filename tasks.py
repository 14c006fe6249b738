"""The demo and the tests, each in an environment that this makes. It needs only Python.

python tasks.py demo [DEVICE]
python tasks.py test
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.resolve()
PACKAGES = "examples/portarr-toygpu", "examples/entropic-transport"
KIT = "conformance/portarr_conformance"
PYTEST = "-m", "pytest", "-n", "auto", "--dist", "worksteal"
INSTALL = "-m", "pip", "install", "--quiet", "--no-compile"


def run(*command: str | Path, **variables: str) -> None:
    """Run a command in the project's folder, and exit if it fails."""
    print(shlex.join(map(str, command)), flush=True)
    # pip compiles nothing, so Python must keep the bytecode of what it does import.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables
    if status := subprocess.run(command, cwd=ROOT, env=variables).returncode:
        sys.exit(status)


def python_in(folder: str) -> Path:
    """The interpreter of a virtual environment, which is made if it is not there."""
    python = ROOT / folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    if not any(python.parent.glob("pip*")):  # which is made last
        run(sys.executable, "-m", "venv", folder)
    return python


def install() -> Path:
    """The interpreter that has all that the tests need."""
    python, stamp = python_in(".venv"), ROOT / ".venv/installed"
    wanted = b"".join((ROOT / at / "pyproject.toml").read_bytes() for at in (".", *PACKAGES))
    if not stamp.exists() or stamp.read_bytes() != wanted:
        run(python, *INSTALL, "-e", ".[dev]")
        run(python, *INSTALL, "--no-deps", *(f"--editable={folder}" for folder in PACKAGES))
        stamp.write_bytes(wanted)
    return python


def lint() -> None:
    python = install()
    run(python, "-m", "ruff", "check", ".")
    run(python, "-m", "ruff", "format", "--check", ".")
    run(python, "-m", "mypy")


def test() -> None:
    lint()
    python = install()
    run(python, *PYTEST)
    run(python, *PYTEST, "conformance", "--device", "dask")
    # An empty XLA_FLAGS gives XLA's default optimisations, which the other tests turn off.
    exact = f"{KIT}/test_random_programs.py", f"{KIT}/test_exactness.py"
    run(python, *PYTEST, *exact, "--device", "jax", XLA_FLAGS="")


def demo(device: str) -> None:
    """It installs only the backend that it runs on, which is the extra of the same name."""
    python = python_in(".venv-demo")
    run(python, *INSTALL, "-e", f".[fast,examples,{device.partition(':')[0]}]")
    run(python, "examples/digits.py", "--device", device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["demo", "test", "lint", "install"])
    parser.add_argument("device", nargs="?", default="numpy", help="where the demo trains")
    chosen = parser.parse_args()
    tasks = {"demo": lambda: demo(chosen.device), "test": test, "lint": lint, "install": install}
    tasks[chosen.task]()

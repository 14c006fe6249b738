import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def run(tmp_path, tmp_path_factory):
    """Writes modules to a new folder and runs pytest there. Gives its exit code and output."""
    # Compiling is most of a short run, so the runs share their bytecode.
    cache = tmp_path_factory.getbasetemp() / "bytecode"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}

    def run(*args, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *args]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    return run

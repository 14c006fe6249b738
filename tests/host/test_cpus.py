"""Code generation for each CPU that LLVM can name. A failure aborts, so each runs in a process."""

import re
import subprocess
import sys

import pytest

START = """
import sys
import llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
triple, names = sys.argv[1], sys.argv[2:]
"""

# A program runs here, and then its kernels are written and compiled again for each CPU.
GENERATE = """
import numpy as np, portarr as pa
from portarr_ext.host.llvm import jit
from portarr_ext.host.runtime import driver

kernels, compiled = [], jit.compiled
jit.compiled = lambda *kernel: kernels.append(kernel) or compiled(*kernel)
jit.Cpu.lanes = lambda self, dtype: 2 if dtype == "float64" else 4
pa.compile(lambda x, half, ids: pa.sigmoid(x[ids] @ x.T)[:, :1] * half)(
    np.ones((9, 8), np.float32), np.ones((5, 7), np.float16), np.arange(5)
)
driver.helper()

def become(name):
    llvm.get_host_cpu_name = lambda: name
    jit.cpu.cache_clear()
    return jit.cpu()

llvm.get_process_triple, llvm.get_host_cpu_features = lambda: triple, llvm.FeatureMap
jit._Compiler._engine = lambda self: None
jit._Compiler.loaded = jit._Compiler._object
for i, name in enumerate({become(name): name for name in names}.values()):
    print(become(name), file=sys.stderr, flush=True)
    jit._compiler.cache_clear()
    # Every Arm name gives one target. There are over a hundred for x86, and each takes a share.
    assert all(compiled(*kernel) for kernel in (kernels[i % 3 :: 3] if jit.cpu().x86 else kernels))
print(len(kernels))
"""


def run(script, *arguments):
    command = [sys.executable, "-c", START + script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1000:]
    return done


@pytest.mark.parametrize(
    ("triple", "example"),
    [
        ("x86_64-unknown-linux-gnu", "i686"),
        ("aarch64-unknown-linux-gnu", "oryon-1"),
        ("aarch64-pc-windows-msvc", "oryon-1"),
        ("arm64-apple-darwin24.0.0", "apple-m1"),
    ],
)
def test_every_name_and_an_unknown_one(triple, example):
    listed = run("llvm.Target.from_triple(triple).create_target_machine('help')", triple).stderr
    names = re.findall(r"^  (\S+) +- Select the .* processor", listed, re.MULTILINE)
    assert example in names
    assert int(run(GENERATE, triple, *names, "not-made-yet").stdout) >= 4

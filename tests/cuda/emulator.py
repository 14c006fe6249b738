"""A driver that runs the CUDA kernels on the CPU, over NumPy arrays or torch CPU tensors.

Each source is also compiled by NVRTC, so whatever a test runs is known to build for a GPU.
"""

import copy
import ctypes
import functools
import math
import re
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cupy._core.core import compile_with_cache
from cupy.cuda import compiler, function, nvrtc, runtime

from portarr.plugin import host_dtype
from portarr_ext.cuda.driver import OPTIONS, PRELUDE, Driver

FAULTS = [None, "the arguments do not fit", "a misaligned access", "threads missed a barrier"]
MARGIN = 64
CUDA_R_16BF = getattr(runtime, "CUDA_R_16BF", 14)  # CuPy 13 does not name it
CUBLAS_DTYPES = {
    runtime.CUDA_R_16F: "float16",
    CUDA_R_16BF: "bfloat16",
    runtime.CUDA_R_32F: "float32",
    runtime.CUDA_R_64F: "float64",
    runtime.CUDA_C_32F: "complex64",
    runtime.CUDA_C_64F: "complex128",
}


OLDEST_GPU = "75" if nvrtc.getVersion() >= (13, 0) else "61"
"""CUDA 12 builds for the GTX 10 series, and CUDA 13 for nothing before sm_75."""


@functools.cache
def cupy_options(arch=OLDEST_GPU):
    """What reaches NVRTC when `cupy.RawKernel` is given ours."""
    source, target, real = "// a kernel", f"-arch=sm_{arch}", compiler._NVRTCProgram.compile

    def compile(program, options, *rest):
        if program.src == source:
            raise StopIteration(options)
        return real(program, options, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StopIteration) as stopped:
        patch.setattr(compiler._NVRTCProgram, "compile", compile)
        patch.setattr(function, "Module", list)  # these two need a driver
        patch.setattr(compiler, "_get_arch_for_options_for_nvrtc", lambda _: (target, "cubin"))
        patch.setenv("CUPY_CACHE_IN_MEMORY", "1")
        compile_with_cache(source, OPTIONS, arch, prepend_cupy_headers=False)
    return stopped.value.value


@functools.cache
def for_gpu(source, arch=OLDEST_GPU):
    """Compile to machine code, and return the PTX on the way to it."""
    program = nvrtc.createProgram(PRELUDE + source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, cupy_options(arch))
    except nvrtc.NVRTCError:
        raise AssertionError(nvrtc.getProgramLog(program)) from None
    assert nvrtc.getCUBIN(program)
    return nvrtc.getPTX(program).decode()


class Toolchain:
    def __init__(self, folder):
        self.folder, self.built = folder, {}
        include = Path(__file__).with_name("include")
        self.command = [
            "g++",
            "-std=c++20",
            "-fPIC",
            "-Og",
            "-fno-gnu-unique",
            "-fsanitize=alignment",
        ]
        self.command += [f"-I{folder}", f"-I{include}"]
        self.command += [option for option in cupy_options() if option.startswith("-I")]
        self.run(include / "emulate.h", "-o", folder / "emulate.h.gch")

    def run(self, *args):
        done = subprocess.run([*self.command, *args], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def build(self, source):
        if source not in self.built:
            for_gpu(source, "75" if "Operands<" in source else OLDEST_GPU)  # programs need sm_70
            entries = [
                f"ENTRY({name})" for name in re.findall(r"__global__ (?:\S+ )?void (\w+)", source)
            ]
            path = self.folder / f"kernel{len(self.built)}.cpp"
            path.write_text("\n".join(["#include <emulate.h>", source, *entries]))
            self.run("-c", path, "-o", path.with_suffix(".o"))
            link = ["g++", "-shared", path.with_suffix(".o"), "-o", path.with_suffix(".so")]
            subprocess.run(link, check=True)
            self.built[source] = ctypes.CDLL(path.with_suffix(".so"))
        return self.built[source]


def matrices(address, code, count, step, rows, columns, leading, transposed):
    """`count` column-major matrices, as cuBLAS's documentation lays them out."""
    stored = (columns, rows) if transposed else (rows, columns)
    assert leading >= max(1, stored[0]) and step >= 0
    dtype = host_dtype(CUBLAS_DTYPES[code])
    extent = (count - 1) * step + (stored[1] - 1) * leading + stored[0]
    memory = (ctypes.c_char * (extent * dtype.itemsize)).from_address(address)
    strides = [n * dtype.itemsize for n in (step, 1, leading)]
    stack = np.ndarray((count, *stored), dtype, memory, strides=strides)
    return stack.swapaxes(1, 2) if transposed else stack


class Emulator(Driver):
    def __init__(self, backend, toolchain):
        super().__init__(backend)
        self.toolchain = toolchain
        self.launches, self.products, self.buffers = [], [], []
        self.graphs, self.captured_streams = 0, set()
        self.last_blocks = None  # to run only so many blocks, at the end of the grid

    def capability(self, gpu):
        return 75

    def address(self, x):
        return self.backend.memory(x)[0]

    def current(self, x):
        return nullcontext()

    def stream(self, x):
        return SimpleNamespace(ptr=1, is_capturing=lambda: 1 in self.captured_streams)

    def reserves_graph_memory(self):
        return self.backend.name == "torch" or super().reserves_graph_memory()

    def recorded(self, source, names, start):
        """As in a graph, the launches keep the arguments that they had then."""
        launches = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self, "start", lambda *args: launches.append(copy.deepcopy(args[:-1])))
            start(None)
        assert {launch[1] for launch in launches} == set(names)
        self.graphs += 1
        return lambda stream: [self.start(*launch, stream) for launch in launches]

    def empty(self, like, shape, dtype):
        """Full of NaN, between margins that no kernel may touch."""
        size = math.prod(shape) * host_dtype(dtype).itemsize
        buffer = np.full(size + 2 * MARGIN, 0xFF, np.uint8)
        self.buffers.append(buffer)
        host = np.ndarray(shape, host_dtype(dtype), buffer, MARGIN)
        return self.backend.from_host(host, self.backend.place(like))

    def check_margins(self):
        for buffer in self.buffers:
            assert buffer[:MARGIN].min() == buffer[-MARGIN:].min() == 0xFF, "a write out of bounds"

    def start(self, source, name, blocks, threads, args, stream):
        assert 0 < blocks < 2**31 and threads % 32 == 0 and all(x.size == 1 for x in args)
        self.launches.append((source, name, blocks))
        values = [np.array(x) for x in args]
        sizes = np.array([x.nbytes for x in values])
        assert sizes.sum() <= (
            32764 if name.startswith("step") else 4096
        )  # the first from CUDA 12.1
        pointers = np.array([x.ctypes.data for x in values])
        # Only a kernel with barriers needs a stack for each thread, which is far slower.
        body = source.partition(f"void {name}(")[2].partition("\n}")[0]
        barriers = bool(
            re.search(r"_partial|over_block|over_team|tile<|row_total|__syncthreads", body)
        )
        first = max(0, blocks - (self.last_blocks or blocks))
        launch = [first, blocks, threads, barriers, len(args)]
        launch = np.array([*launch, sizes.ctypes.data, pointers.ctypes.data])
        run = getattr(self.toolchain.build(source), f"run_{name}")
        fault = run(ctypes.c_void_p(launch.ctypes.data))
        assert not fault, FAULTS[fault]

    def gemm(self, ta, tb, m, n, k, alpha, a, a_type, lda, sa, b, b_type, ldb, sb, beta, *rest):
        c, c_type, ldc, sc, count, compute, algorithm = rest
        self.products.append((a, b, count))
        half = a_type in (runtime.CUDA_R_16F, CUDA_R_16BF)
        scale = runtime.CUDA_R_32F if half else a_type
        assert a_type == b_type and c_type in (a_type, scale) and algorithm == -1
        assert compute == (70 if scale in (runtime.CUDA_R_64F, runtime.CUDA_C_64F) else 68)
        alpha, beta = (matrices(at, scale, 1, 0, 1, 1, 1, False)[0, 0, 0] for at in (alpha, beta))
        left = matrices(a, a_type, count, sa, m, k, lda, ta).astype(alpha.dtype)
        right = matrices(b, b_type, count, sb, k, n, ldb, tb).astype(alpha.dtype)
        out = matrices(c, c_type, count, sc, m, n, ldc, False)
        out[...] = alpha * (left @ right) + (beta * out.astype(alpha.dtype) if beta else 0)

"""From LLVM's text to machine code, which is kept on disk under a digest of that text."""

import functools
import hashlib
import os
import warnings
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from platformdirs import user_cache_dir

from portarr import PortarrWarning
from portarr.dispatch.forks import lock_that_forks_await
from portarr_ext.floors import too_old
from portarr_ext.host.llvm import store
from portarr_ext.host.llvm.code import Code, Lanes

_LARGE = 1 << 18  # elements in a call, from which the want of a kernel is worth a warning
_NAME = "portarr_kernel"

_EACH_ENGINE = 64
"""How many functions are loaded together, and so freed together."""

_lock = lock_that_forks_await()


class Cpu(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def fuses(self) -> bool:
        """Whether it has an instruction that multiplies and adds with one rounding."""
        return not self.x86 or "+fma" in self.features

    @property
    def multiplies_pairs(self) -> bool:
        """Whether bfloat16 is multiplied in pairs. The gain has been measured only on AMD's."""
        return "+avx512bf16" in self.features and self.name.startswith("znver")

    @property
    def registers(self) -> int:
        return 16 if self.x86 and "+avx512f" not in self.features else 32

    def lanes(self, dtype: str) -> int:
        """How many numbers a register holds. All but float64 count as four bytes."""
        size = 64 if "+avx512f" in self.features else 32 if "+avx2" in self.features else 16
        return size // (8 if dtype == "float64" else 4)


@functools.cache
def missing() -> str | None:
    """Why no kernel can be compiled, if none can. This imports llvmlite."""
    with _lock:
        try:
            import llvmlite

            if reason := too_old(llvmlite):
                return reason
            import llvmlite.binding

            llvmlite.binding.check_jit_execution()
        except (ImportError, OSError) as error:
            cause = f"{type(error).__name__}: {error}"
            return f"host kernels need llvmlite ({cause}); install the extra portarr[fast]"
    return None


def declines(sizes: Iterable[int]) -> str | None:
    """`missing()`, for a call on arrays of these sizes that a kernel would otherwise take."""
    if (reason := missing()) and sum(sizes) >= _LARGE:
        _warn_once(reason)
    return reason


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(PortarrWarning(f"large arrays take slower routes: {reason}"), stacklevel=1)


@functools.cache
def cpu() -> Cpu:
    """What kernels are compiled for."""
    import llvmlite.binding as llvm

    with _lock:
        features = llvm.get_host_cpu_features()
        host = Cpu(llvm.get_process_triple(), llvm.get_host_cpu_name(), features.flatten())
    if host.x86:  # LLVM aborts if it does not know from the name that the CPU has 64 bits
        return host if features.get("64bit") else host._replace(features="+64bit,+sse2")
    # LLVM aborts where its model of an Arm core's timing is incomplete, as that of oryon-1 is.
    # The features alone say which instructions there are.
    return host._replace(name="generic") if host.arm else host


class _Engine:
    """The memory of some functions' machine code, which is freed with the last of them."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.addresses = engine, dict[str, int]()
        # Under the lock, as LLVM's own would stay held in a child that was forked meanwhile.
        weakref.finalize(self, _free, engine).atexit = False


def _free(engine: Any) -> None:
    with _lock:
        engine.close()


class Function(int):
    """The address of machine code, which stays loaded for as long as this object lives."""

    engine: _Engine


class _Compiler:
    def __init__(self) -> None:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        self.llvm, self._engines = llvm, weakref.WeakValueDictionary[str, _Engine]()
        self.machine, self._latest = self._machine(), self._engine()

    def _engine(self) -> _Engine:
        llvm = self.llvm
        return _Engine(llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine()))

    def _machine(self) -> Any:
        triple, name, features = host = cpu()
        reloc = "static" if host.x86 else "default"
        return self.llvm.Target.from_triple(triple).create_target_machine(
            name, features, opt=2, reloc=reloc, codemodel="jitdefault", jit=True
        )

    def _object(self, text: str) -> bytes:
        module = self.llvm.parse_assembly(text)
        module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
        module.verify()
        # Kernels are vectorised, unrolled and hoisted as they are written.
        passes = self.llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        options = self.llvm.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, self.llvm.create_pass_builder(self.machine, options))
        return self.machine.emit_object(module)

    def loaded(self, text: str) -> Function:
        key = repr((text, cpu(), self.llvm.llvm_version_info))
        name = f"portarr_{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        if (home := self._engines.get(name)) is None:
            folder = os.environ.get("PORTARR_CACHE_DIR") or user_cache_dir("portarr", False)
            if (data := store.read(path := Path(folder, f"{name}.kernel"))) is None:
                store.write(path, data := self._object(text.replace(_NAME, name)))
            if len(self._latest.addresses) == _EACH_ENGINE:
                self._latest = self._engine()
            home = self._latest
            home.engine.add_object_file(self.llvm.ObjectFileRef.from_data(data))
            home.engine.finalize_object()
            home.addresses[name] = home.engine.get_function_address(name)
            self._engines[name] = home
        function = Function(home.addresses[name])
        function.engine = home
        return function


_compiler = functools.cache(_Compiler)


def compiled(write: Callable[..., None], parameters: int) -> Function:
    """The function that `write(code, *parameters)` writes. All are int64."""
    code = Code()
    given = [Lanes(code, "int64", 1, f"%p{i}") for i in range(parameters)]
    write(code, *given)
    text = code.text(_NAME, [*map(str, given)], '"min-legal-vector-width"="512"')
    with _lock:
        return _compiler().loaded(text)

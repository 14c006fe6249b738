import os
from importlib.metadata import distributions

# These must be set before the libraries start.
# Two JAX devices on the CPU, to test placement and sharding. Compiling is most of JAX's time here.
XLA_FLAGS = "--xla_force_host_platform_device_count=2 --xla_backend_optimization_level=0"
if any(own.version.startswith(("0.8.", "0.9.", "0.10.")) for own in distributions(name="jaxlib")):
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"  # a later one aborts on this flag
os.environ.setdefault("XLA_FLAGS", XLA_FLAGS)
# Idle threads would spin on the cores that other test processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("SCIPY_ARRAY_API", "1")

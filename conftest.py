import os

# Two JAX devices on the CPU, to test placement and sharding. It must be set before JAX starts.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")

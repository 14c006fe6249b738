PYTHON ?= python3
DEVICE ?= numpy
FIRST ?= 0
SCALE ?= 1000
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --dist worksteal
KIT := conformance/portarr_conformance
RANDOM := $(KIT)/test_random_programs.py
PLUGIN := examples/portarr-toygpu

# pip compiles nothing, so Python must keep the bytecode of what it does import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test fuzz lint test-gpu test-oldest test-newest test-settings test-arm test-windows bench

demo:
	$(PYTHON) tasks.py demo $(DEVICE)

test:
	$(PYTHON) tasks.py test

lint:
	$(PYTHON) tasks.py lint

# An empty XLA_FLAGS gives XLA's default optimisations, which the other tests turn off.
fuzz: export XLA_FLAGS =
fuzz: .venv/installed
	$(call random,0,40) $(RANDOM) --device numpy
	$(call random,40,50) $(RANDOM) --device torch:cpu
	$(call random,0,2) $(RANDOM) --device jax --device mlx
	$(call random,0,2) tests/cuda/test_cuda_random_programs.py

# Runs the seeds between two multiples of SCALE, counted from FIRST.
random = PORTARR_SEEDS=$$(($(FIRST) + $1 * $(SCALE))):$$(($(FIRST) + $2 * $(SCALE))) $(PYTEST) -q

test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu: .venv/installed
	$(BIN)/pip install --quiet -e '.[cupy]' 'jax[cuda13]'
	$(BIN)/pytest -m gpu tests/cuda
	$(BIN)/pytest conformance --device cupy:0 --device torch:cuda:0

# Each lower bound in pyproject.toml, exactly. conda-forge has torch without gigabytes of CUDA.
OLD := .venv-oldest
test-oldest: export LD_LIBRARY_PATH = $(CURDIR)/$(OLD)/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib
test-oldest: $(OLD)/installed
	$(OLD)/bin/pytest conformance $(addprefix --device ,numpy torch:cpu mlx jax:cpu:0 dask)
	$(OLD)/bin/pytest tests/cuda tests/dispatch/test_torch_versions.py

$(OLD)/installed: pyproject.toml
	micromamba create --quiet --yes --prefix ./$(OLD) -c conda-forge python=3.11 pip 'pytorch=2.6.0=cpu*'
	grep -oE '[a-z][]a-z0-9_[-]*>=[0-9.]+' $< | sed 's/\[.*\]//; s/>=/==/' > $(OLD)/floors.txt
	$(OLD)/bin/pip install --quiet --no-compile --constraint $(OLD)/floors.txt \
		-e '.[fast,torch,mlx,jax,dask,conformance,examples]' cupy-cuda12x \
		'nvidia-cuda-nvrtc-cu12==12.4.*' 'nvidia-cuda-runtime-cu12==12.4.*'
	touch $@

# The newest Python has the newest libraries too, with torch's CUDA build, which takes gigabytes.
NEW := .venv-newest
FREE := .venv-free-threaded
# flax 0.12.12 cannot be imported beside JAX 0.12.2.
WITHOUT_FLAX := --ignore tests/tree/test_flax.py -k 'not trees-and-devices.md'
test-newest: $(NEW)/installed $(FREE)/installed
	$(NEW)/bin/pytest -n auto --dist worksteal $(WITHOUT_FLAX)
	PYTHON_GIL=0 $(FREE)/bin/pytest --device numpy tests/host/test_many_threads.py \
		$(patsubst %,$(KIT)/test_%.py,exactness fuse grad optim training)

$(NEW)/installed: pyproject.toml
	micromamba create --quiet --yes --prefix ./$(NEW) -c conda-forge python=3.15 pip
	$(NEW)/bin/pip install --quiet --no-compile -e '.[dev]'
	$(NEW)/bin/pip install --quiet --no-deps -e $(PLUGIN)
	touch $@

$(FREE)/installed: pyproject.toml
	micromamba create --quiet --yes --prefix ./$(FREE) -c conda-forge 'python=3.14.*=*_cp314t' pip
	$(FREE)/bin/pip install --quiet --no-compile -e '.[fast]' pytest
	touch $@

# Settings that many users have: JAX's strict promotion, and mx.compile for all work, as on Metal.
test-settings: .venv/installed
	JAX_NUMPY_RANK_PROMOTION=raise JAX_NUMPY_DTYPE_PROMOTION=strict $(PYTEST) conformance --device jax
	$(PYTEST) -p tests.mlx_compiled conformance --device mlx

# Windows's own Python and wheels, under Wine, which needs pipes for the standard streams.
WINDOWS := $(CURDIR)/.venv-windows
FOR_WINDOWS := $(PYTHON) -m pip install --quiet --no-compile --target $(WINDOWS)/Lib/site-packages \
	--upgrade --python-version 3.12 --only-binary :all: --platform win_amd64
test-windows: export WINEPREFIX = $(WINDOWS)/prefix
test-windows: export WINEDLLOVERRIDES = ucrtbase=n,b
test-windows: export WINEDEBUG = -all
# Wine lacks the call by which the OpenMP in torch looks at the machine.
test-windows: export KMP_AFFINITY = disabled
test-windows: export PYTHONPATH = Z:$(CURDIR)\;Z:$(CURDIR)/conformance
test-windows: SHELL = bash -o pipefail
test-windows: $(WINDOWS)/installed
	true | wine $(WINDOWS)/python.exe -m pytest --device numpy conformance \
		$(patsubst %,tests/host/test_%.py,threads thread_limits many_threads kernel_cache) \
		$(patsubst %,tests/checkpoint/test_%.py,damage open_file) 2>&1 | cat

$(WINDOWS)/installed: pyproject.toml
	micromamba create --quiet --yes --no-pyc --prefix $(WINDOWS) -c conda-forge \
		--platform win-64 python=3.12
	$(FOR_WINDOWS) '.[fast]' 'dask[array]' colorama pytest filelock jinja2 networkx sympy typing_extensions
	$(FOR_WINDOWS) safetensors==0.4.2  # a later one needs a library that Wine 8 lacks
	$(FOR_WINDOWS) --no-deps torch==2.13.0  # pip would give it the dependencies that it has on Linux
	echo 'import sys; sys.modules["_wmi"] = None' > $(WINDOWS)/Lib/site-packages/no_wmi.pth
	winecfg -v win10
	touch $@

# The host kernels on 64-bit Arm, emulated on an x86-64 machine.
ARM := $(CURDIR)/.venv-arm
test-arm: export PYTHONPATH = conformance
test-arm: $(ARM)/installed
	qemu-aarch64-static -cpu neoverse-n1 -L $(ARM)/aarch64-conda-linux-gnu/sysroot \
		$(ARM)/bin/python -m pytest --device numpy \
		$(patsubst %,$(KIT)/test_%.py,conv fuse network optim pool products random training)

$(ARM)/installed: pyproject.toml
	micromamba create --quiet --yes --no-pyc --prefix $(ARM) -c conda-forge \
		--platform linux-aarch64 python=3.11 sysroot_linux-aarch64=2.28
	$(PYTHON) -m pip install --quiet --no-compile --target $(ARM)/lib/python3.11/site-packages \
		--python-version 3.11 --only-binary :all: --upgrade \
		$(addprefix --platform manylinux,2014_aarch64 _2_28_aarch64) '.[fast]' pytest
	touch $@

bench: .venv/installed
	$(BIN)/python -m pip install -e '.[bench]'
	$(BIN)/python -m benchmarks

.PHONY: .venv/installed
.venv/installed:
	$(PYTHON) tasks.py install

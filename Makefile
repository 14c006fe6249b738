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

.PHONY: demo test fuzz lint test-gpu test-oldest test-arm bench

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py --device $(DEVICE)

test: lint
	$(PYTEST)
	$(PYTEST) conformance --device dask
	XLA_FLAGS= $(PYTEST) $(RANDOM) $(KIT)/test_exactness.py --device jax

# An empty XLA_FLAGS gives XLA's default optimisations, which the other tests turn off.
fuzz: export XLA_FLAGS =
fuzz: .venv/installed
	$(call random,0,40) $(RANDOM) --device numpy
	$(call random,40,50) $(RANDOM) --device torch:cpu
	$(call random,0,2) $(RANDOM) --device jax --device mlx
	$(call random,0,2) tests/cuda/test_cuda_random_programs.py

# Runs the seeds between two multiples of SCALE, counted from FIRST.
random = PORTARR_SEEDS=$$(($(FIRST) + $1 * $(SCALE))):$$(($(FIRST) + $2 * $(SCALE))) $(PYTEST) -q

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
	$(BIN)/python -m benchmarks

.venv/installed: pyproject.toml $(PLUGIN)/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -e '.[dev]'
	$(BIN)/pip install --quiet --no-deps -e $(PLUGIN)
	touch $@

# The demo needs only the backend that it runs on, which is the extra of the same name.
BACKEND := $(firstword $(subst :, ,$(DEVICE)))

.PHONY: .venv-demo/installed
.venv-demo/installed:
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --no-compile -e '.[fast,examples,$(BACKEND)]'

PYTHON ?= python3
DEVICE ?= numpy
BIN := .venv/bin
PLUGIN := examples/portarr-toygpu

# pip compiles nothing, so Python must keep the bytecode of what it does import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-gpu bench

demo: .venv-demo/installed
	.venv-demo/bin/python examples/digits.py --device $(DEVICE)

test: lint
	$(BIN)/pytest -n auto --dist worksteal
	$(BIN)/pytest -n auto --dist worksteal conformance --device dask

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
test-gpu: .venv/installed
	$(BIN)/pip install --quiet -e '.[cupy]' 'jax[cuda13]'
	$(BIN)/pytest -m gpu tests/cuda
	$(BIN)/pytest conformance --device cupy:0 --device torch:cuda:0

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

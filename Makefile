# Every target sets up what it needs in .venv. To use an environment that you already have, name
# its interpreter, and nothing is installed:  make test PYTHON=python
VENV ?= .venv
BOOTSTRAP_PYTHON ?= python3
# The requirement that a new venv gets its PyTorch from, such as torch==2.13.0.
TORCH ?= torch
PYTEST_ARGS ?=
# Processes for `make test` and `make test-quick`; 0 runs them in pytest's own.
WORKERS ?= auto
# Which of avx2, baseline and cuda `make wheel` compiles; by default all that it can.
WHEEL_TARGETS ?=
WHEEL_DIR ?= dist
# For `make performance`: the folder of public graphs, if you have them, and the sections to measure (default: all).
DATA ?= data
SECTIONS ?=
# More flags for `make performance` and `make regression`.
ARGS ?=

ifeq ($(origin PYTHON),command line)
environment =
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := $(VENV)/bin/python
environment = $(VENV)/.has-$(1)
endif

NATIVE_SOURCES = $(shell find csrc -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
tool = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")/$(1)
# PyTorch's caching allocator would hide reads past the end of a tensor, and of unwritten memory.
# cuda-bindings asks the driver for functions that it may lack, which would count as errors.
SANITIZE = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no

.PHONY: help install install-dev install-full demo kernels wheel test test-quick test-gpu sanitize check-cuda docs performance regression lint format

help:  ## List the targets
	@grep -hE '^[a-z-]+:.*##' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 14

$(VENV)/bin/python:
	$(BOOTSTRAP_PYTHON) -m venv $(VENV)

# The extras that come with another, and so need no second run of pip.
within-test = harness
within-dev = harness test

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	$(PYTHON) -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	@touch $@ $(within-$*:%=$(VENV)/.has-%)

install: $(call environment,harness)  ## Install the library and its commands
install-dev: $(call environment,dev)  ## Also the test and lint tools
install-full: install-dev $(call environment,nvcc)  ## Also NVIDIA's pip packages of nvcc

demo: install  ## Fuse a layer of one's own, train on a built-in data set, and time a layer beside PyG's
	$(PYTHON) examples/own_layer.py
	$(PYTHON) scripts/train.py --dataset xor --model gcn
	$(PYTHON) scripts/benchmark.py --layer gat_v2 --heads 4 --scope aggr --mode train \
		--backend auto pyg --num-nodes 10000 --iters 5 --warmup 1

kernels: $(call environment,test)  ## Compile every kernel now, not on first use
	$(PYTHON) -m edgefuse.native

wheel: install  ## Build a wheel with prebuilt kernels, for machines with no compiler
	rm -rf build/libraries
	$(PYTHON) -m edgefuse.native.bundle build/libraries --targets $(WHEEL_TARGETS)
	HATCH_BUILD_HOOK_ENABLE_CUSTOM=true $(PYTHON) -m pip wheel --no-deps --wheel-dir "$(WHEEL_DIR)" .

test: kernels  ## Run the tests; those for a GPU are skipped without one
	$(PYTHON) -m pytest -n $(WORKERS) $(PYTEST_ARGS)

test-quick: kernels  ## Run a few cases of every test, but for the slow ones and those for a GPU
	$(PYTHON) -m pytest -n $(WORKERS) --quick $(PYTEST_ARGS)

test-gpu: kernels  ## Run the GPU tests, and fail if there is no GPU
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no GPU')"
	$(PYTHON) -m pytest -m gpu $(PYTEST_ARGS)

sanitize: sanitize-memcheck sanitize-racecheck sanitize-initcheck  ## Run a cut of them under compute-sanitizer

# racecheck is slow, so it is spared PyTorch's kernels.
sanitize-racecheck: SANITIZE += --kernel-name kns=edgefuse

sanitize-%: kernels
	$(SANITIZE) --tool $* $(PYTHON) -m pytest -q -m "gpu and sanitizer" $(PYTEST_ARGS)

check-cuda: $(call environment,test)  ## Compile the CUDA kernels for the oldest supported GPU; needs no GPU
	CUDA_VISIBLE_DEVICES= TORCH_CUDA_ARCH_LIST=8.0 $(PYTHON) -m edgefuse.native --device cuda

docs: install  ## Write docs/api.md from the docstrings, and the table of PyG's convs
	$(PYTHON) docs/generate_api.py
	$(PYTHON) docs/generate_convs.py

performance: kernels  ## Time whole models and operations beside their peers, and rewrite the tables and the chart
	$(PYTHON) benchmarks/report.py $(SECTIONS) --data "$(DATA)" $(ARGS)

regression: kernels  ## Fail if whole steps, layer calls or kernels are slower than this hardware's saved results
	$(PYTHON) benchmarks/regression.py $(ARGS)

lint: install-dev  ## Check style, types and the direction of imports
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(call tool,lint-imports)
	$(call tool,clang-format) --dry-run --Werror $(NATIVE_SOURCES)

format: install-dev  ## Reformat Python, C++ and CUDA
	$(PYTHON) -m ruff check --fix-only .
	$(PYTHON) -m ruff format .
	$(call tool,clang-format) -i $(NATIVE_SOURCES)

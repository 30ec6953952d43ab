MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
GPU_PYTHON ?= 3.12
BIN := .venv/bin
KERNELS := $(shell find engine/device/cpu/native -type f) engine/device/cpu/build.py
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: services serve demo test test-all test-gpu test-install test-formats test-avx512 test-arm lint gpu-kit gpu-rehearsal

serve: .venv/installed
	exec $(BIN)/baton serve --model-path $(MODEL) $(FLAGS)

demo: .venv/installed
	$(BIN)/python -m examples.demo

# The suite compares servers with the cpu device, so it hides any GPU from `--device auto`.
# It starts many processes, so it keeps their bytecode even where the environment says not to.
PYTEST := CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile

# The tests of several routers and of the KV store start these servers, and are skipped without them.
services: build/services/bin/etcd

build/services/bin/etcd:
	micromamba create --yes --quiet --prefix $(CURDIR)/build/services --channel conda-forge etcd valkey-server

test: .venv/installed-dev
	$(PYTEST) -m 'not slow' $(FLAGS)

test-all: .venv/installed-dev
	$(PYTEST) $(FLAGS)

# The CPU tiers that this processor may lack, under emulation. They need an x86-64 host with AVX2.
test-avx512 test-arm: test-%: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(BIN)/python -m tests.emulation.$* $(FLAGS)

test-gpu: .venv/installed-dev
	@if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(BIN)/python -m benchmarks.gpu_run --out build/gpu-run --seconds 1800; \
	else \
		echo "skipped: torch sees no CUDA GPU. 'make test' runs the cuda kernels under Triton's interpreter."; \
	fi

# For a GPU machine with no network. docs/cuda.md says how to use it.
gpu-kit: .venv/installed-dev
	$(BIN)/python -m benchmarks.gpu_run.kit --python $(GPU_PYTHON)

gpu-rehearsal: .venv/installed-dev
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m tests.bare_machine

# FLAGS go to pip. With none, the new environment gets the newest releases, as a user's would.
test-install: .venv/installed-dev services
	$(BIN)/python -m tests.installs $(FLAGS)

# Quantization tools write checkpoints for Baton to load. They need different releases of transformers, so each is
# installed by itself under build/quantizers. FLAGS go to pytest.
test-formats: .venv/installed-dev
	rm -rf build/quantizers/written
	CUDA_VISIBLE_DEVICES= PYTHONDONTWRITEBYTECODE= $(BIN)/pytest tests/quantizers/checks.py $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installing also compiles the CPU kernels.
.venv/installed: pyproject.toml constraints.txt setup.py $(KERNELS) | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt setup.py $(KERNELS) | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/installed

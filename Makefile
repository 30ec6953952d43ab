MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find engine/device/cpu/native -type f) engine/device/cpu/build.py
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt --editable

.PHONY: serve test lint

serve: .venv/installed
	exec $(BIN)/baton serve --model-path $(MODEL) $(FLAGS)

test: .venv/installed-dev
	$(BIN)/pytest $(FLAGS)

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

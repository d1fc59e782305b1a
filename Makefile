PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_SOURCES := CMakeLists.txt $(shell find jsparse/kernels -type f ! -name '*.py*' ! -name '*.so')

.PHONY: demo test lint docs bench

demo: $(VENV)/examples.installed
	$(BIN)/python examples/movielens.py

test: $(VENV)/dev.installed
	$(BIN)/pytest -q -n auto --maxprocesses 8

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs the package in place, with one extra, and compiles its kernels.
$(VENV)/%.installed: pyproject.toml $(KERNEL_SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_SOURCES := CMakeLists.txt $(wildcard csrc/*.cmake csrc/*/*)
# The CUDA kernels take minutes to compile, so they are built only where there is a GPU.
CUDA ?= $(if $(shell command -v nvidia-smi),ON,OFF)

# pip is told to write no bytecode, so Python must, or each test's subprocess parses JAX again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow h100 colab lint docs bench

demo: $(VENV)/extra.examples
	$(BIN)/python examples/movielens.py

test: $(VENV)/extra.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

slow: $(VENV)/extra.dev
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m slow

# Needs nvcc, and jsparse installed with CUDA=ON.
h100: $(VENV)/extra.dev $(VENV)/cuda-plugin
	nvcc --version
	JAX_PLATFORMS=cpu PYTHONPATH=$(VENV)/cuda-plugin $(BIN)/pytest -q -n auto --maxprocesses 8 \
		--dist worksteal tests/test_h100.py

colab: $(VENV)/extra.dev
	$(BIN)/pytest -q -m downloads tests/examples/test_colab_install.py

lint: $(VENV)/extra.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/extra.dev
	$(BIN)/mkdocs build --strict

# Real data go in as DATA='--graph FILE --matrices FILE...'.
bench: $(VENV)/extra.bench
	$(BIN)/python -m benchmarks $(DATA)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml $(KERNEL_SOURCES) | $(BIN)/pip
	@echo 'Installing jsparse and compiling its kernels, which takes a minute or two.'
	$(BIN)/pip install --quiet --no-compile --editable . -C cmake.define.JSPARSE_CUDA=$(CUDA)
	touch $@

# It is kept apart, because JAX complains at every start of a plugin that finds no GPU.
$(VENV)/cuda-plugin: $(VENV)/installed
	rm -rf $@
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		$(BIN)/pip install --quiet --no-compile --no-deps --target $@ \
		jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version

# jsparse is installed by now, so this only adds the extra's packages.
$(VENV)/extra.%: $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile 'jsparse[$*]'
	touch $@

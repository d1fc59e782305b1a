PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal
KERNEL_SOURCES := CMakeLists.txt $(wildcard csrc/*.cmake csrc/*/*)
# The CUDA kernels take minutes to compile, so they are built only where there is a GPU.
CUDA ?= $(if $(shell command -v nvidia-smi),ON,OFF)

# pip is told to write no bytecode, so Python must, or each test's subprocess parses JAX again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test slow h100 colab lint docs bench

demo: install-examples
	$(BIN)/python examples/movielens.py

test: install-test
	$(PYTEST) --sample-sweeps

slow: install-test
	$(PYTEST) --sample-sweeps -m slow

# Needs nvcc, and jsparse installed with CUDA=ON.
h100: $(VENV)/cuda-plugin
	nvcc --version
	JAX_PLATFORMS=cpu PYTHONPATH=$(VENV)/cuda-plugin $(PYTEST) tests/test_h100.py

colab: install-test
	$(BIN)/pytest -q -m downloads tests/examples/test_colab_install.py

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install-dev
	$(BIN)/mkdocs build --strict

# Real data go in as DATA='--graph FILE --matrices FILE...'.
bench: install-bench
	$(BIN)/python -m benchmarks $(DATA)

# Installs jsparse with one of its extras. The packages arrive while the kernels compile.
install-%: | $(BIN)/pip
	@$(MAKE) --silent --jobs=2 $(VENV)/installed $(VENV)/extra.$*

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Without MAKEFLAGS the build uses every core, and not just one of those two jobs.
$(VENV)/installed: pyproject.toml $(KERNEL_SOURCES)
	echo 'Installing jsparse and compiling its kernels, which takes a minute or two.'
	MAKEFLAGS= $(INSTALL) --no-deps --editable . -C cmake.define.JSPARSE_CUDA=$(CUDA)
	touch $@

$(VENV)/extra.%: pyproject.toml
	$(BIN)/python scripts/list_requirements.py $* >$(VENV)/requirements.txt
	$(INSTALL) --requirement $(VENV)/requirements.txt
	touch $@

# It is kept apart, because JAX complains at every start of a plugin that finds no GPU.
$(VENV)/cuda-plugin: pyproject.toml | install-test
	rm -rf $@
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
		$(INSTALL) --no-deps --target $@ jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version

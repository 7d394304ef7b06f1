VENV ?= .venv
LOCK_FILE ?= requirements.lock
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTHON_VERSION := $(strip $(shell cat .python-version))

# Each candidate is run, because a pyenv shim exists even for a version that is not installed or not selected.
PYTHON ?= $(shell for candidate in python$(PYTHON_VERSION) python3 python "py -$(PYTHON_VERSION)" \
	$$(PYENV_VERSION=$(PYTHON_VERSION) pyenv which python 2>/dev/null) \
	$$(uv python find --system $(PYTHON_VERSION) 2>/dev/null) \
	$$(IFS=:; for directory in $$PATH; do echo "$$directory/python$(PYTHON_VERSION)"; done); do \
	$$candidate --version 2>/dev/null | grep -q '^Python $(PYTHON_VERSION)\.' && echo "$$candidate" && break; done)
MISSING_PYTHON := Python $(PYTHON_VERSION) was not found. Get it with `uv python install $(PYTHON_VERSION)`, \
	with `pyenv install $(PYTHON_VERSION)` or from python.org, or pass PYTHON=/path/to/python

# uv is several times as fast as pip, but ignores pip's index settings, so it is used only where the user has it.
# Like pip, it must compile the bytecode: where Python may not cache that, every start takes twice as long.
INSTALL = $(if $(shell command -v uv),uv pip install --python $(VENV) --compile-bytecode,$(BIN)/python -m pip install) --no-deps
RESOLVE = $(BIN)/uv pip compile pyproject.toml --all-extras --universal --python-version $(PYTHON_VERSION) \
	--upgrade --no-annotate --custom-compile-command 'make lock' --quiet

.PHONY: setup demo test test-latest lint docs reference lock

setup: $(VENV)/.installed

# The lock file lists every dependency. Without --no-deps, pip would add opencv-python, which needs libGL.
$(VENV)/.installed: pyproject.toml $(LOCK_FILE) .python-version
	$(BIN)/python --version 2>/dev/null | grep -q '^Python $(PYTHON_VERSION)\.' \
		|| $(or $(PYTHON),$(error $(MISSING_PYTHON))) -m venv $(if $(filter .venv,$(VENV)),--clear) $(VENV)
	$(INSTALL) --quiet --requirement $(LOCK_FILE) --editable .
	touch $@

demo: setup
	$(BIN)/tlreid demo

test: setup
	$(BIN)/pytest -n 2

# Tests against the newest release of every dependency, in a second environment.
test-latest: setup
	mkdir -p build
	$(RESOLVE) --output-file build/latest.lock
	$(MAKE) test VENV=build/venv-latest LOCK_FILE=build/latest.lock

lint: setup docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Builds the manual into build/site. A broken link or a malformed docstring is an error.
docs: setup
	$(BIN)/mkdocs build --strict

# Regenerates docs/commands.md and docs/config.md from the argument parser and configs/defaults.yaml.
reference: setup
	$(BIN)/python tools/generate_reference.py

# Pins the newest release of every dependency, for Linux, macOS and Windows.
lock: setup
	$(RESOLVE) --output-file $(LOCK_FILE)

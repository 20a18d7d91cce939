# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# Few of the installed modules are ever imported. Python compiles those once, on first use.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest -q -p no:cacheprovider
# `make test` narrows each suite's choice of markers with this.
ONLY :=

BACKENDS := tensorflow jax torch
# The oldest Keras that is supported, Colab's, and the newest.
KERAS_VERSIONS := 3.10.0 3.13.2 newest
BACKEND_TESTS := $(BACKENDS:%=test-%)
KERAS_TESTS := $(KERAS_VERSIONS:%=test-keras-%)
CHECKS := $(BACKEND_TESTS) test-tutorials $(KERAS_TESTS) lint docs

.PHONY: demo test test-all $(CHECKS)

demo: .venv/has-jax
	KERAS_BACKEND=jax $(BIN)/keras-clipada demo

test: .venv/has-dev
	$(MAKE) -j2 $(CHECKS) ONLY="and not exhaustive"

test-all: .venv/has-dev
	$(MAKE) -j2 $(CHECKS)

# PyTorch compiles nothing, so it always runs every case.
test-torch: override ONLY :=

$(BACKEND_TESTS): test-%: .venv/has-dev
	KERAS_BACKEND=$* $(PYTEST) -m "not tutorial $(ONLY)"

# The core alone: keras-hub ties the experiments to one Keras.
$(KERAS_TESTS): test-keras-%: .venv/has-dev
	$(PIP) --upgrade --no-deps --target .venv/keras-$* $(subst ==newest,,keras==$*)
	KERAS_BACKEND=torch PYTHONPATH="$(CURDIR)/.venv/keras-$*" \
		$(PYTEST) -m "not tutorial $(ONLY)" tests --ignore tests/experiments

test-tutorials: .venv/has-dev
	$(PYTEST) -m "tutorial $(ONLY)" tests/experiments/test_tutorials.py

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(PIP) --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# Few of the installed modules are ever imported. Python compiles those once, on first use.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
PYTEST := $(BIN)/pytest -q -p no:cacheprovider
# `make test` narrows each suite's choice of markers with this.
ONLY :=
# What other versions of Keras are given: keras-hub ties the experiments to one.
OTHER_KERAS := tests --ignore tests/experiments
# `make test` gives them only the tests that lean on Keras' own code.
FACING_KERAS := $(patsubst %,tests/test_%.py,keras_internals with_keras resuming \
	saved_files auto_format clipped clipped_in_fit clipped_saving monitor noise precision metrics \
	schedules presets outliers nonfinite_guard loss_scale replicas_torch exclusions \
	loading_across)

BACKENDS := tensorflow jax torch
# The oldest Keras that is supported, Colab's, and the newest.
KERAS_VERSIONS := 3.10.0 3.13.2 newest
# The oldest releases that pyproject.toml allows. An older PyTorch is several gigabytes.
OLDEST_jax := jax==0.5.0
OLDEST_tensorflow := tensorflow==2.18.0
OLDEST_TESTS := test-oldest-jax test-oldest-tensorflow
BACKEND_TESTS := $(BACKENDS:%=test-%)
KERAS_TESTS := $(KERAS_VERSIONS:%=test-keras-%)
CHECKS := $(BACKEND_TESTS) test-tutorials $(KERAS_TESTS) lint docs

.PHONY: demo dist test test-all test-device test-wheel $(CHECKS) $(OLDEST_TESTS)

demo: .venv/has-jax
	KERAS_BACKEND=jax $(BIN)/keras-clipada demo

# setuptools would pack files that an earlier build left behind.
dist: | $(BIN)/pip
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

test: .venv/has-dev
	$(MAKE) -j2 $(filter-out test-keras-3.13.2,$(CHECKS)) \
		ONLY="and not exhaustive" OTHER_KERAS="$(FACING_KERAS)"

test-all: .venv/has-dev
	$(MAKE) -j2 $(CHECKS) $(OLDEST_TESTS) test-wheel

# This installs nothing: it uses the Keras, the backend and the pytest that PYTHON has.
test-device:
	PYTHONPATH="$(CURDIR):$(PYTHONPATH)" $(PYTHON) benchmarks/device.py $(ARGS)

# PyTorch compiles nothing, so it always runs every case, if not on both paths.
test-torch: override ONLY := $(if $(ONLY),and not second_path)

test-jax test-torch: test-%: .venv/has-dev
	KERAS_BACKEND=$* $(PYTEST) -m "not tutorial $(ONLY)"

# TensorFlow keeps all code that it compiles, and one process for every case would run
# out of Linux's memory maps. `make test` runs only the first of these.
THE_REST := not tutorial and exhaustive and not portable
FIRST_HALF := tests/test_[a-k]*.py
test-tensorflow: .venv/has-dev
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not (tutorial or exhaustive or portable) $(ONLY)"
ifeq ($(ONLY),)
	KERAS_BACKEND=tensorflow $(PYTEST) -m "not tutorial and portable"
	KERAS_BACKEND=tensorflow $(PYTEST) -m "$(THE_REST)" $(FIRST_HALF)
	KERAS_BACKEND=tensorflow $(PYTEST) -m "$(THE_REST)" --ignore-glob "$(FIRST_HALF)"
endif

$(KERAS_TESTS): test-keras-%: .venv/has-dev
	$(PIP) --upgrade --no-deps --target .venv/keras-$* $(subst ==newest,,keras==$*)
	KERAS_BACKEND=torch PYTHONPATH="$(CURDIR)/.venv/keras-$*" \
		$(PYTEST) -m "not tutorial $(ONLY)" $(OTHER_KERAS)

# Left out: three tests that fail in Keras 3.10's own code, and one for a copy of a table
# that the XLA of TensorFlow 2.18 still makes.
test-oldest-jax: LEFT_OUT := -m "not exhaustive" -k "not lowers_for_a_tpu"
test-oldest-tensorflow: LEFT_OUT := -m "not (exhaustive or portable)" \
	-k "not (Muon or reaches_the_user or does_not_copy_a_table)"

$(OLDEST_TESTS): test-oldest-%: .venv/has-dev
	$(PYTHON) -m venv .venv/oldest-$*
	.venv/oldest-$*/bin/pip install --quiet --no-compile --editable ".[$*]" \
		$(OLDEST_$*) keras==$(firstword $(KERAS_VERSIONS)) \
		hypothesis pandas pytest scipy tensorboard
	KERAS_BACKEND=$* .venv/oldest-$*/bin/pytest -q -p no:cacheprovider \
		$(LEFT_OUT) $(OTHER_KERAS)

# The README's example, with only what the wheel installs. -I keeps the checkout out.
test-wheel: dist
	$(PYTHON) -m venv --clear .venv/wheel
	.venv/wheel/bin/pip install --quiet --no-compile "$$(ls dist/*.whl)[jax]"
	sed -n '/^```python$$/,/^```$$/p' README.md | grep -v '^```' > .venv/wheel/example.py
	cd .venv/wheel && KERAS_BACKEND=jax bin/python -I example.py | grep clip_rate

test-tutorials: .venv/has-dev
	$(PYTEST) -m "tutorial $(ONLY)" tests/experiments/test_tutorials.py

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict
	! grep -q DEFAULT_ site/api/index.html

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(PIP) --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

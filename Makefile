# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
# Few of the installed modules are ever imported. Python compiles those once, on first use.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# Most of a test's time goes to compiling tiny programs. This turns off LLVM's tuning of
# the machine code. XLA's own rewrites, which can change a result, stay on.
XLA := --xla_backend_optimization_level=0
# After the same rewrites, XLA's older code generators compile much faster.
QUICK_XLA := $(XLA) --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters
# `make test` sets this. It leaves out the slow tests.
QUICK :=
ONLY := $(if $(QUICK),and not slow)
PYTEST_OF = XLA_FLAGS="$(if $(QUICK),$(QUICK_XLA),$(XLA))" $(1)/pytest -q -p no:cacheprovider
PYTEST := $(call PYTEST_OF,$(BIN))

# .venv has the newest Keras. These are the oldest that is supported, Colab's, and the
# newest that keras-hub imports with.
OLDEST_KERAS := 3.10.0
HUB_KERAS := 3.15.1
KERAS_VERSIONS := $(OLDEST_KERAS) 3.13.2 $(HUB_KERAS)
WITH_KERAS = PYTHONPATH="$(CURDIR)/.venv/keras-$(1)"
# `make test` gives the oldest only the first cases of tests that lean on Keras' own code.
FACING_KERAS := $(addprefix tests/,with_keras saving fit/test_nonfinite_guard.py \
	optimizers/test_clipped_in_fit.py optimizers/test_presets.py diagnostics/test_monitor.py \
	step/test_precision.py step/test_loss_scale.py test_metrics.py test_schedules.py)

# The oldest releases that pyproject.toml allows. An older PyTorch is several gigabytes.
OLDEST_jax := jax==0.5.0
OLDEST_tensorflow := "tensorflow==2.18.0; python_version < '3.13'" \
	"tensorflow==2.20.0; python_version >= '3.13'"

BACKENDS := tensorflow jax torch
BACKEND_TESTS := $(BACKENDS:%=test-%)
GLUE_TESTS := $(BACKENDS:%=test-glue-%)
WHEEL_TESTS := $(BACKENDS:%=test-wheel-%)
KERAS_TESTS := $(KERAS_VERSIONS:%=test-keras-%)
OLDEST_TESTS := test-oldest-jax test-oldest-tensorflow
CHECKS := $(BACKEND_TESTS) test-tutorials $(GLUE_TESTS) test-keras-$(OLDEST_KERAS) lint docs

.PHONY: demo dist test test-all test-device test-wheel $(CHECKS) $(KERAS_TESTS) $(OLDEST_TESTS) \
	$(WHEEL_TESTS)

demo: .venv/has-jax
	KERAS_BACKEND=jax $(BIN)/keras-clipada demo

# setuptools would pack files that an earlier build left behind.
dist: | $(BIN)/pip
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

test: .venv/has-dev
	$(MAKE) -j2 $(filter-out test-glue-tensorflow,$(CHECKS)) QUICK=yes

test-all: .venv/has-dev
	$(MAKE) -j2 $(BACKEND_TESTS) $(OLDEST_TESTS) $(KERAS_TESTS) $(CHECKS) test-wheel

# This installs nothing: it uses the Keras, the backend and the pytest that PYTHON has.
test-device:
	$(PYTHON) -m benchmarks.speed.device $(ARGS)

test-jax test-torch: test-%: .venv/has-dev
	KERAS_BACKEND=$* $(PYTEST) -m "not tutorial $(ONLY)"

# TensorFlow keeps all code that it compiles, and one process for every case would run
# out of Linux's memory maps. So each folder has a process, and the rest shares one.
FOLDERS := backends clipping fit optimizers saving step
TENSORFLOW := KERAS_BACKEND=tensorflow $(PYTEST) -m "not tutorial $(ONLY)"
TENSORFLOW_TESTS := $(if $(QUICK),,$(FOLDERS:%=test-tensorflow-%))

test-tensorflow: .venv/has-dev $(TENSORFLOW_TESTS)
	$(TENSORFLOW) $(TENSORFLOW_TESTS:test-tensorflow-%=--ignore=tests/%)

test-tensorflow-%: .venv/has-dev
	$(TENSORFLOW) tests/$*

# These compile the most, so each file has a process.
test-tensorflow-fit: .venv/has-dev
	for file in $$(find tests/fit -name 'test_*.py'); do $(TENSORFLOW) $$file || exit; done

$(GLUE_TESTS): test-glue-%: .venv/keras-$(HUB_KERAS)
	KERAS_BACKEND=$* $(call WITH_KERAS,$(HUB_KERAS)) \
		$(PYTEST) -m "not tutorial $(ONLY)" tests/experiments/glue/test_*.py

$(KERAS_TESTS): test-keras-%: .venv/keras-%
	KERAS_BACKEND=torch $(call WITH_KERAS,$*) \
		$(PYTEST) -m "not (tutorial or slow $(if $(QUICK),or repeat))" \
		$(if $(QUICK),$(FACING_KERAS),tests)

# Left out: three tests that fail in Keras 3.10's own code, and those for copies
# that the XLA of these releases still makes.
test-oldest-jax: LEFT_OUT := lowers_for_a_tpu or no_large_temporary
test-oldest-tensorflow: LEFT_OUT := Muon or reaches_the_user or does_not_copy_a_table \
	or no_large_temporary

$(OLDEST_TESTS): test-oldest-%: .venv/has-dev
	$(PYTHON) -m venv .venv/oldest-$*
	.venv/oldest-$*/bin/pip install --quiet --no-compile --editable ".[$*]" \
		$(OLDEST_$*) keras==$(OLDEST_KERAS) \
		cloudpickle hypothesis pandas pytest scipy tensorboard
	KERAS_BACKEND=$* $(call PYTEST_OF,.venv/oldest-$*/bin) -m "not (tutorial or repeat)" \
		-k "not ($(LEFT_OUT) or test_benchmarks)" tests

# The README's example, with only what the wheel installs. -I keeps the checkout out.
# Each backend has an environment of its own, so that its extra must be enough.
test-wheel: $(WHEEL_TESTS)

test-wheel-torch: PIN := torch==2.13.0
$(WHEEL_TESTS): test-wheel-%: dist
	$(PYTHON) -m venv --clear .venv/wheel-$*
	.venv/wheel-$*/bin/pip install --quiet --no-compile "$$(ls dist/*.whl)[$*]" $(PIN)
	sed -n '/^```python$$/,/^```$$/p' README.md | grep -v '^```' > .venv/wheel-$*/example.py
	cd .venv/wheel-$* && KERAS_BACKEND=$* bin/python -I example.py | grep "left out 1 of"

test-tutorials: .venv/keras-$(HUB_KERAS)
ifndef QUICK
	$(PYTEST) -m tutorial tests/test_tutorials.py
endif
	$(call WITH_KERAS,$(HUB_KERAS)) \
		$(PYTEST) -m "tutorial $(ONLY)" tests/experiments/glue/test_albert_tutorials.py

docs: .venv/has-dev
	$(BIN)/mkdocs build --strict
	! grep -q DEFAULT_ site/api/index.html

lint: .venv/has-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/keras-%: .venv/has-dev
	$(PIP) --upgrade --no-deps --target $@ keras==$*
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(PIP) --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
CONSTRAINTS ?= -c constraints.txt
BIN := .venv/bin
PARALLEL := -q -n 2 --dist load --maxschedchunk 1
PYTEST := $(BIN)/pytest $(PARALLEL)
RUNNERS := $(patsubst %,tests/lab/training/test_%.py,runners fingerprints metrics users_files)
ARCHITECTURES := tests/optimizers/test_architectures.py
KERAS_HUB := tests/lab/training/test_keras_hub.py
TEST_TOOLS := $(shell grep -E '^(hypothesis|optuna|playwright|pytest|pytest-xdist)==' constraints.txt)
ON_EVERY_BACKEND := tests/optimizers tests/released/test_models.py $(RUNNERS)
OLDEST_KERAS := $(shell sed -n 's/.*"keras>=\(.*\)".*/\1/p' pyproject.toml)
NEAR_KERAS := $(patsubst %,tests/optimizers/test_%.py,hooks lora roles saving) tests/released/test_models.py
REFERENCES := tests/optimizers/test_references.py

export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: compare test test-rest references oldest floors newest constraints lint bench

compare: .venv/installed
	$(BIN)/kopt compare $(ARGS)

test: .venv/installed-dev
	KERAS_BACKEND=tensorflow $(PYTEST)

test-rest: .venv/installed-torch
	KERAS_BACKEND=tensorflow $(PYTEST) -m slow
	KERAS_BACKEND=jax $(PYTEST) -m "" $(ON_EVERY_BACKEND) --ignore=$(REFERENCES)
	KERAS_BACKEND=torch $(PYTEST) -m "" $(ON_EVERY_BACKEND)

references: .venv/installed-dev
	XLA_FLAGS= KERAS_BACKEND=tensorflow $(PYTEST) -m "" $(REFERENCES)
	XLA_FLAGS= KERAS_BACKEND=jax $(PYTEST) -m "" $(REFERENCES)

oldest: .venv/installed-torch
	$(BIN)/pip install -q --no-deps --upgrade --target .venv/oldest keras==$(OLDEST_KERAS).0
	PYTHONPATH=$(CURDIR)/.venv/oldest KERAS_BACKEND=torch $(PYTEST) -m "" $(NEAR_KERAS) $(RUNNERS) $(KERAS_HUB) \
		$(ARCHITECTURES) "tests/test_docs.py::test_examples_run[fine-tuning.md]"
	PYTHONPATH=$(CURDIR)/.venv/oldest KERAS_BACKEND=jax $(PYTEST) -m "" tests/optimizers/test_sharding.py $(KERAS_HUB) $(ARCHITECTURES) \
		-k "architectures or sharding or tokens or strings-classifier or statistics"
	PYTHONPATH=$(CURDIR)/.venv/oldest KERAS_BACKEND=tensorflow $(PYTEST) $(KERAS_HUB) $(ARCHITECTURES) \
		-k "architectures or own_fit or statistics"

floors: .venv/installed-dev
	$(BIN)/uv venv -q --clear --python $(OLDEST_PYTHON) .venv/floors
	$(BIN)/uv pip install -q --python .venv/floors --resolution lowest-direct -e ".[dask]" $(TEST_TOOLS)
	KERAS_BACKEND=tensorflow .venv/floors/bin/pytest $(PARALLEL) tests/lab

newest:
	$(NEWEST_PYTHON) -m venv --clear .venv/newest
	.venv/newest/bin/pip install -q .
	mkdir .venv/newest/project && cd .venv/newest/project && ../bin/kopt compare

constraints: .venv/installed-dev
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make constraints" -o constraints.txt $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-torch
	set -e; for backend in tensorflow jax torch; do \
		export KERAS_BACKEND=$$backend; \
		$(BIN)/python benchmarks/steps.py; \
		$(BIN)/python benchmarks/matrices.py; \
		$(BIN)/python benchmarks/memory.py; \
		$(BIN)/python benchmarks/training.py fit callback; \
	done
	KERAS_BACKEND=tensorflow $(BIN)/python benchmarks/training.py trials models comparison reuse $(ARGS)
	KERAS_BACKEND=jax $(BIN)/python benchmarks/training.py comparison $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q $(CONSTRAINTS) -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q $(CONSTRAINTS) -e ".[dev]"
	touch $@ .venv/installed

.venv/installed-torch: .venv/installed-dev
	$(BIN)/pip install -q $(CONSTRAINTS) torch==2.13.0
	touch $@

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist load --maxschedchunk 1
RUNNERS := tests/lab/training/test_runners.py tests/lab/training/test_fingerprints.py
ON_EVERY_BACKEND := tests/optimizers tests/released/test_models.py $(RUNNERS)
OLDEST_KERAS := $(shell sed -n 's/.*"keras>=\(.*\)".*/\1/p' pyproject.toml)
NEAR_KERAS := $(patsubst %,tests/optimizers/test_%.py,hooks roles saving) tests/released/test_models.py
REFERENCES := tests/optimizers/test_references.py

export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: compare test test-rest references oldest lint bench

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
	PYTHONPATH=.venv/oldest KERAS_BACKEND=torch $(PYTEST) -m "" $(NEAR_KERAS) $(RUNNERS)
	PYTHONPATH=.venv/oldest KERAS_BACKEND=jax $(PYTEST) tests/optimizers/test_sharding.py -m ""

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-torch
	set -e; for backend in tensorflow jax torch; do \
		export KERAS_BACKEND=$$backend; \
		$(BIN)/python benchmarks/steps.py; \
		$(BIN)/python benchmarks/memory.py; \
		$(BIN)/python benchmarks/training.py fit callback; \
	done
	KERAS_BACKEND=tensorflow $(BIN)/python benchmarks/training.py trials models comparison reuse $(ARGS)
	KERAS_BACKEND=jax $(BIN)/python benchmarks/training.py comparison $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed

.venv/installed-torch: .venv/installed-dev
	$(BIN)/pip install -q -c constraints.txt torch==2.13.0
	touch $@

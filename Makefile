PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist load --maxschedchunk 1

export MLFLOW_DISABLE_TELEMETRY ?= true

.PHONY: compare test test-torch contract lint bench

compare: .venv/installed
	$(BIN)/kopt compare $(ARGS)

test: .venv/installed-dev
	KERAS_BACKEND=tensorflow $(PYTEST)
	KERAS_BACKEND=jax $(PYTEST) tests/optimizers

test-torch: .venv/installed-torch
	KERAS_BACKEND=torch $(PYTEST) tests/optimizers

contract: .venv/installed-torch
	for backend in tensorflow jax torch; do \
	    KERAS_BACKEND=$$backend $(PYTEST) -m "" tests/optimizers/test_contract.py || exit; \
	done

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/installed-dev
	KERAS_BACKEND=tensorflow $(BIN)/python benchmarks/steps.py
	KERAS_BACKEND=jax $(BIN)/python benchmarks/steps.py adam twins
	KERAS_BACKEND=tensorflow $(BIN)/python benchmarks/training.py $(ARGS)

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

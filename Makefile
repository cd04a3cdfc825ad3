PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
OLDEST := .venv/oldest
NEWEST := .venv/newest

.PHONY: demo ui lint test test-oldest test-cluster test-kubelet soak bench

demo: .venv/for-users
	$(BIN)/airflow-trainer demo

ui: .venv/for-users
	$(BIN)/airflow-trainer ui

lint: .venv/for-developers
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: .venv/for-developers
	$(BIN)/pytest -m "not cluster and not training and not kubelet and not soak"

test-oldest: $(OLDEST)/ready
	$(OLDEST)/bin/pytest -m "not cluster and not training and not kubelet and not soak" --ignore tests/steps

test-cluster: .venv/for-developers $(OLDEST)/ready
	$(BIN)/python -m tests.on_sandbox -m "(cluster or training) and not kubelet and not soak"
	$(OLDEST)/bin/python -m tests.on_sandbox -m oldest

test-kubelet: .venv/for-developers
	$(BIN)/python -m tests.kubelet -m "not soak"

soak: .venv/for-soak $(OLDEST)/ready $(NEWEST)/ready
	$(OLDEST)/bin/pytest -m "not cluster and not training and not soak" tests/steps
	$(BIN)/python -m tests.on_sandbox -m "soak and not kubelet"
	$(NEWEST)/bin/python -m tests.on_sandbox -m oldest
	$(BIN)/python -m tests.kubelet -m soak

bench: .venv/for-developers
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.running
	$(BIN)/python -m benchmarks.crowds
	$(BIN)/python -m benchmarks.pipeline
	$(BIN)/python -m benchmarks.goodput
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python benchmarks/dataset.py
	$(BIN)/python -m benchmarks.training

$(BIN)/uv:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=.")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/for-users: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing Airflow and the provider in .venv"
	$(INSTALL) --python .venv --constraint constraints.txt --editable ".[local]"
	@touch $@

.venv/for-developers: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --constraint constraints.txt --editable ".[local,data,tpe]" --group test --group lint
	@touch $@

.venv/for-soak: .venv/for-developers
	$(INSTALL) --python .venv --constraint constraints.txt --group soak
	@touch $@

.venv/%/ready: pyproject.toml constraints-%.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python .venv $(@D)
	$(INSTALL) --python $(@D) --constraint constraints-$*.txt --editable ".[local,data,tpe]" --group test
	@touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints-dev.txt --editable

.PHONY: bench demo test test-gpu lint format

demo: .venv/examples.installed
	$(BIN)/python examples/digits.py

test: lint .venv/oldest-wandb
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

test-gpu: .venv/dev.installed
	$(BIN)/pytest -m gpu -rsP
	$(BIN)/python -m benchmarks gpu

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The lower bound in setup.cfg, apart from the rest, since it needs an older protobuf.
.venv/oldest-wandb: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $@ wandb==0.19.10

# One marker for each extra, so that the demo does not wait for the test tools.
.venv/%.installed: setup.cfg constraints-dev.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

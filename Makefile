PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints-dev.txt --editable

.PHONY: bench demo test test-firefox test-gpu lint format

demo: .venv/examples.installed
	$(BIN)/python examples/digits.py

# Two workers for two cores, and two more for the tests that mostly wait.
test: lint .venv/oldest-wandb
	$(BIN)/pytest --numprocesses 4 --dist loadgroup --no-loadscope-reorder

test-firefox: .venv/dev.installed
	PAGE_BROWSER=firefox $(BIN)/pytest tests/page

test-gpu: .venv/dev.installed
	$(BIN)/pytest -m gpu -rsP
	$(BIN)/python -m benchmarks gpu

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks

lint: .venv/dev.installed node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

format: .venv/dev.installed node_modules
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	npm run --silent format

# Only the checkers of the page's script.
node_modules: package-lock.json
	npm ci --silent
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The lower bound in setup.cfg, apart from the rest, since it needs an older protobuf.
.venv/oldest-wandb: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $@ wandb==0.19.10

# One marker for each extra, so that the demo does not wait for the test tools.
.venv/%.installed: setup.cfg constraints-dev.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@

# Each target first sets up .venv, if that has not been done. TORCH picks another build: make test TORCH=torch==2.12.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint install-check gpu-check

demo: .venv/installed
	$(BIN)/pergrad demo

test: .venv/dev
	$(BIN)/pytest -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# This one installs nothing, and uses the Python that is active.
gpu-check:
	$(PYTHON) -m benchmarks.gpu

install-check: .venv/dev
	.ci/install-check $(BIN)/python

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

# The dashboard's tests need a browser: the system's, or else playwright's own.
.venv/dev: .venv/installed
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	command -v chromium || (apt-get update -qq && apt-get install -qq --yes chromium) || $(BIN)/playwright install chromium
	touch $@

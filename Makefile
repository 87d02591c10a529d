PYTHON ?= python3
PORT ?= 7837
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: run test lint bench

run: .venv/installed
	@$(BIN)/stepwatch demo --if-empty --url http://127.0.0.1:$(PORT) & demo=$$!; \
	trap 'kill $$demo 2>/dev/null' EXIT; trap 'exit 0' INT TERM; \
	$(BIN)/stepwatch serve --port $(PORT)

test: .venv/installed-dev
	@scripts/install-test-programs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.compare
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.long_job
	$(BIN)/python -m benchmarks.pages

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stepwatch needs Python 3.11 or newer. Name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing stepwatch into .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	@echo "Installing the test tools into .venv"
	@$(INSTALL) --editable '.[dev]'
	@touch $@

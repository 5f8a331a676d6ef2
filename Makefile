PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-real test-browser test-slurm lint

demo: .venv/installed
	$(BIN)/fewsight demo

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# Needs FEWSIGHT_DATA, and downloads released weights.
test-real: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 2 --dist loadfile -m "real_data or pretrained"

# Needs chromium on PATH.
test-browser: .venv/installed-dev
	$(BIN)/pytest -m browser tests/reporting

# Starts a one-node Slurm, as root.
test-slurm: .venv/installed-dev
	.ci/with-slurm $(BIN)/pytest -m slurm tests/workflows/test_slurm.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fewsight needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/installed

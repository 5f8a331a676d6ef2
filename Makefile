PYTHON ?= python3
BIN := .venv/bin
# Tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-sweeps peers test-real test-browser test-slurm lint

demo: .venv/installed
	$(BIN)/fewsight demo

test: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

# The further cases of each kind, and the tests that take another library as their oracle.
test-sweeps: .venv/installed-peers
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m "sweep and not (real_data or pretrained or slurm or browser)"

# The libraries that the benchmarks compare with.
peers: .venv/installed-peers

# Needs FEWSIGHT_DATA, and downloads released weights.
test-real: .venv/installed-dev
	$(BIN)/pytest -n auto --maxprocesses 2 --dist loadfile -m "real_data or pretrained"

# Needs chromium on PATH.
test-browser: .venv/installed-dev
	$(BIN)/pytest -m browser tests/reporting tests/workflows/label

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

.venv/installed-peers: .venv/installed-dev
	$(BIN)/python -m pip install -e ".[dev,peers]"
	touch $@

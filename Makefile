# Each target sets up its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
JAX ?= jax

.PHONY: demo test lint docs

demo: $(VENV)/has-library
	$(VENV)/bin/branchax play 2048

test: $(VENV)/has-test
	$(VENV)/bin/python -m pytest -q -n 2

lint: $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/has-docs
	$(VENV)/bin/sphinx-build --quiet --fail-on-warning docs build/site

$(VENV)/has-library: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet "$(JAX)" -e .
	touch $@

$(VENV)/has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet "$(JAX)" -e ".[$*]"
	touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("branchax needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

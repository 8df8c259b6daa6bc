PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-slow lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mmclad needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --prefer-binary --editable '.[dev]'
	@# opencv-python needs desktop libraries, which servers and slim containers lack.
	$(BIN)/python -c 'import cv2' 2>/dev/null || $(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@

demo: $(INSTALLED)
	$(BIN)/mmclad demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint slim

demo: .venv/.base
	$(BIN)/patchcanary demo

test: .venv/.dev slim
	SLIM_PYTHON=$(CURDIR)/.venv-slim/bin/python $(BIN)/pytest --numprocesses 2 --dist loadfile

# Its wheel holds a copy of the source, so it is installed anew each time.
slim:
	test -d .venv-slim || $(PYTHON) -m venv .venv-slim
	.venv-slim/bin/pip install --quiet ./slim

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Ultralytics brings an OpenCV that needs libGL, which servers lack, and it overwrites the headless one.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@ .venv/.base

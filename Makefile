PYTHON ?= python3
BIN := .venv/bin
# On Linux, PyPI's PyTorch brings gigabytes of CUDA libraries. PyTorch's own index has a build without them.
CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: demo test lint slim

demo: .venv/.base
	$(BIN)/patchcanary demo

test: .venv/.dev slim
	SLIM_PYTHON=$(CURDIR)/.venv-slim/bin/python $(BIN)/pytest --numprocesses 2 --dist loadfile

# The slim wheel holds a copy of the source, so it is installed anew each time.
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
	@echo "Installing into .venv. This downloads about 0.5 GB, or about 3 GB on Linux with an NVIDIA GPU"
	@echo "or when PyTorch's CPU-only build is out of reach. The demo's detector is another 170 MB."
	@if [ "$$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null; then \
	    $(BIN)/pip install --retries 0 --timeout 20 --no-deps --index-url $(CPU_INDEX) torch torchvision || \
	    echo "PyTorch's CPU-only build is out of reach, so the download is about 3 GB."; \
	fi
	$(BIN)/pip install --editable ".[watch]"
	touch $@

# Ultralytics brings an OpenCV that needs libGL, which servers lack, and it overwrites the headless one.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --force-reinstall --no-deps opencv-python-headless
	touch $@ .venv/.base

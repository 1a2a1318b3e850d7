PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test check docs gpu-check wheel

setup: .venv/.dev

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp per extra, so that the demo does not wait for the development tools.
.venv/.racing .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

demo: .venv/.racing
	$(BIN)/lightning run recipes/car_racing.py

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

# It installs nothing, so it runs offline: in .venv if there is one, and otherwise with $(PYTHON).
# It needs pytest and no extra, so it collects no doctests, and only the files named test_gpu.py.
gpu-check: RUN := $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	@$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs CUDA, and torch finds no device.')"
	$(RUN) -m pytest -q tests -o addopts= -o python_files=test_gpu.py -m gpu --junitxml runs/gpu-check/tests.xml
	$(RUN) -m benchmarks.gpu_check --out runs/gpu-check/figures.json

wheel:
	PYTHON=$(PYTHON) .ci/check-install wheel

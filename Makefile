PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test check wheel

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
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

check: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel:
	PYTHON=$(PYTHON) .ci/check-install wheel

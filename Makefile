PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint

# Both commands find a fault, so each must exit with status 1.
demo: .venv/ready
	cd tests/cases/generate-opaque-model/broken && { $(BIN)/gradlint .; test $$? = 1; }
	cd tests/cases/generate-opaque-model/broken && { $(BIN)/gradlint run train.py; test $$? = 1; }

test: .venv/ready
	$(BIN)/pytest -n 2 --dist loadgroup

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml requirements-test.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-test.txt -e ".[live]"
	touch $@

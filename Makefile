PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadgroup

.PHONY: install demo test test-download test-gpu test-install lint format bench growth

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

demo: install
	$(BIN)/tst demo

test: install
	$(PYTEST) -m "not download"

test-download: install
	HF_HUB_OFFLINE=0 $(PYTEST) -m download

test-gpu: install
	TST_TEST_GPU=1 $(BIN)/pytest -m gpu

test-install: install
	$(BIN)/python -m build --wheel --outdir build/wheel .
	PYTHON=$(PYTHON) scripts/check_install.sh build/wheel/*.whl

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

bench: install
	$(BIN)/python -m benchmarks.speed $(ARGS)

growth: install
	$(BIN)/python -m benchmarks.growth $(ARGS)

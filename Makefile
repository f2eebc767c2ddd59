PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
OLDEST := .venv-oldest
# Without a venv of ours, the machine's own packages, as on Colab.
GPU_PYTHON := $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
PRETEND_GPU := PYTHONPATH=$(CURDIR)/tests/pretend_gpu GLOO_SOCKET_IFNAME=lo $(BIN)/python

.PHONY: install demo test test-slow test-download test-gpu test-install test-notebook test-oldest gpu-check gpu-check-pretend
.PHONY: lint format bench bench-gpu bench-gpu-pretend bench-batches bench-serving bench-server bench-busy bench-promises bench-decisions bench-copies bench-tables bench-calibrate quality growth fuzz

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml setup.py requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@

demo: install
	$(BIN)/tst demo

test: install
	$(PYTEST) -m "not download and not notebook and not slow"

test-slow: install
	$(PYTEST) -m slow

test-download: install
	HF_HUB_OFFLINE=0 $(PYTEST) -m download

fuzz: install
	TST_FUZZ_SECONDS=600 $(BIN)/pytest -n 2 -rP --show-capture=stdout tests/data/test_fuzz.py

test-gpu: install
	TST_TEST_GPU=1 $(BIN)/pytest tests/test_gpu.py

test-install: install
	$(BIN)/python -m build --wheel --outdir build/wheel .
	PYTHON=$(PYTHON) scripts/check_light_install.sh build/wheel/*.whl
	PYTHON=$(PYTHON) scripts/check_install.sh build/wheel/*.whl

test-notebook: install
	$(BIN)/pytest tests/test_notebook.py

# TensorBoard's server needs pkg_resources before 2.21, and setuptools dropped that in 82.
$(OLDEST)/.installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv --clear $(OLDEST)
	sed 's/>=/==/' requirements.txt > $(OLDEST)/pinned.txt
	$(OLDEST)/bin/python -m pip install --quiet -r $(OLDEST)/pinned.txt -e . "setuptools<82" \
		pytest pytest-xdist hypothesis nbclient ipykernel
	touch $@

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -n 2 --dist loadfile tests/data tests/test_machine.py tests/commands/test_paper.py \
		tests/training/test_distributed.py tests/training/test_checkpoints.py tests/cli/test_shutdown.py tests/test_notebook.py \
		tests/commands/test_calibrate_options.py

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check

gpu-check-pretend: install
	$(PRETEND_GPU) -m benchmarks.gpu_check --small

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

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu_speed

bench-gpu-pretend: install
	$(PRETEND_GPU) -m benchmarks.gpu_speed --small

bench-batches: install
	$(BIN)/python -m benchmarks.batches $(ARGS)

bench-serving: install
	$(BIN)/python -m benchmarks.serving $(ARGS)

bench-server: install
	$(BIN)/python -m benchmarks.server $(ARGS)

bench-busy: install
	$(BIN)/python -m benchmarks.busy_core $(ARGS)

bench-promises: install
	$(BIN)/python -m benchmarks.promises $(ARGS)
	$(BIN)/python -m benchmarks.shares $(ARGS)

bench-decisions: install
	$(BIN)/python -m benchmarks.decisions $(ARGS)

bench-copies: install
	$(BIN)/python -m benchmarks.copies $(ARGS)

bench-tables: install
	$(BIN)/python -m benchmarks.tables $(ARGS)

bench-calibrate: install
	$(BIN)/python -m benchmarks.calibration_cost $(ARGS)

quality: install
	$(BIN)/python -m pip install --quiet -e ".[quality]"
	$(BIN)/python -m benchmarks.quality $(ARGS)

growth: install
	$(BIN)/python -m benchmarks.growth $(ARGS)

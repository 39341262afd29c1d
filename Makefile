PYTHON ?= python3
BIN := .venv/bin
# By default they spin, and take the cores from the other test process.
IDLE_THREADS_SLEEP := OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4

.PHONY: setup run test check-results benchmarks gpu-check

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: setup
	$(BIN)/python -m smoothrate.rate_experiment
	$(BIN)/python -m grokadd.run

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(IDLE_THREADS_SLEEP) $(BIN)/python -m pytest -n 2 --dist loadfile

check-results: setup
	$(BIN)/python -m pytest checks

benchmarks: setup
	$(BIN)/python -m benchmarks

# It installs nothing, so that it needs no network and keeps the machine's own torch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check

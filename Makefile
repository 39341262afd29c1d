PYTHON ?= python3
OUT ?= runs
DEVICE := cuda
BIN := .venv/bin
INSTALLER ?= $(BIN)/python -m pip install
# By default they spin, and take the cores from the other test process.
IDLE_THREADS_SLEEP := OMP_WAIT_POLICY=PASSIVE OPENBLAS_THREAD_TIMEOUT=4

.PHONY: setup run test mypy pytest quick docs figures check-results benchmarks gpu-bundle gpu-check

# Named after its Python, so that another Python gets a new environment.
MADE_BY := .venv/.made-by-$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")

setup: .venv/.ready

$(MADE_BY):
	$(PYTHON) -m venv --clear .venv
	touch $@

.venv/.ready: pyproject.toml constraints.txt $(MADE_BY)
	$(INSTALLER) --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

run: setup
	$(BIN)/python -m smoothrate.rate_experiment
	$(BIN)/python -m grokadd.run

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(MAKE) -j2 mypy pytest

mypy: setup
	$(BIN)/mypy

pytest: setup
	$(IDLE_THREADS_SLEEP) $(BIN)/python -m pytest -n 2 --dist loadfile

quick: setup
	$(IDLE_THREADS_SLEEP) $(BIN)/python -m pytest -n 2 -m "not slow and not headline"

docs: setup
	$(BIN)/mkdocs build --strict

figures: setup
	$(BIN)/python -m benchmarks.figures

check-results: setup
	$(BIN)/python -m pytest -m headline

benchmarks: setup
	$(BIN)/python -m benchmarks

# Pure Python, so it serves any machine: what a stock PyTorch image lacks, or may have too old.
gpu-bundle:
	rm -rf .gpu-bundle
	$(PYTHON) -m pip install --quiet --constraint constraints.txt --target .gpu-bundle \
		--no-deps --no-compile --only-binary=:all: --implementation py --abi none --platform any \
		chardet docstring-parser filelock lazy_loader loky typeguard typing-extensions tyro

# It installs nothing, so that it needs no network and keeps the machine's own torch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check --out "$(OUT)" --device $(DEVICE)

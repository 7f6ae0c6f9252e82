PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses 2 --dist worksteal
# The release that development is done on. Set TORCH=torch for the newest, or pin your own.
TORCH ?= torch==2.13.0
# The oldest and the newest that are supported, for test-versions.
VERSIONS ?= 2.11.0 2.14.1
# The GPU targets use the Python at hand when there is no .venv, as on a GPU image.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))

.PHONY: demo test test-all test-browser test-download lint test-strict test-ops test-models test-fuzz bench bench-training test-gpu bench-gpu test-kernels test-versions test-install

# Triton fails if it cannot write its cache, which is in the home directory by default.
test test-all test-kernels: export TRITON_CACHE_DIR ?= $(CURDIR)/build/triton

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/python -m shardwright.tools.demo

test: .venv/installed
	$(BIN)/lit --succinct tests/filecheck
	$(PYTEST) -m "not (slow or browser or download)"

test-all: test
	$(PYTEST) -m "slow or download"

test-browser: .venv/installed
	$(BIN)/pytest -q -m browser

test-download: .venv/installed
	$(BIN)/pytest -q -m "download and not slow"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

test-strict: .venv/installed
	SHARDWRIGHT_TEST_STRICT=1 $(PYTEST) -m "not (slow or browser or download)" tests/e2e

test-ops: .venv/installed
	$(BIN)/python tests/support/operator_sweep.py

test-models: .venv/installed
	$(BIN)/python tests/support/model_sweep.py $(ARGS)

test-kernels: .venv/installed
	$(BIN)/python tests/support/kernel_targets.py
	$(BIN)/python tests/support/kernel_sweep.py 1000 400 sm_90

test-versions:
	set -e; for version in $(VERSIONS); do \
		$(PYTHON) -m venv .venv-$$version; \
		.venv-$$version/bin/pip install --quiet "torch==$$version" --editable ".[dev]"; \
		.venv-$$version/bin/pytest -q -m "not browser" $(ARGS); \
	done

test-install:
	$(PYTHON) tests/support/installs.py "$(TORCH)"

test-fuzz: .venv/installed
	$(BIN)/python tests/support/fuzz.py

bench: .venv/installed
	$(BIN)/python bench/step.py
	$(BIN)/python bench/slow_link.py
	$(BIN)/python bench/context.py
	$(BIN)/python bench/experts.py
	$(BIN)/python bench/experts.py --slow-link
	$(BIN)/python bench/pipeline.py
	$(BIN)/python bench/values.py
	$(BIN)/python bench/host.py
	$(BIN)/python bench/update.py
	$(BIN)/python bench/planning.py
	$(BIN)/python bench/compiles.py
	$(BIN)/python bench/predictions.py
	$(BIN)/python bench/published.py
	$(BIN)/python bench/jobs.py
	$(BIN)/python bench/traffic.py

bench-training: .venv/installed
	$(BIN)/python bench/trainer.py
	$(BIN)/python bench/startup.py
	$(BIN)/python bench/generate.py
	$(BIN)/python bench/float8.py
	$(BIN)/python bench/soak.py

test-gpu:
	$(GPU_PYTHON) tests/gpu/run.py $(ARGS)

bench-gpu:
	$(GPU_PYTHON) bench/gpu.py $(ARGS)

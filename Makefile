PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# The demo needs only the locked runtime and py-rattler, so it does not wait for the test tools.
RUNTIME := $(VENV)/.runtime
DEV := $(VENV)/.dev
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate
export GRPC_VERBOSITY ?= ERROR

.PHONY: demo test e2e e2e-full soak fuzz bench lint generate lock

demo: $(RUNTIME)  ## ARGS=--keep leaves the cluster up
	@$(BIN)/rdma-dra demo $(ARGS)

test: $(DEV)  ## unit and integration layers; they mostly wait, so two run at a time
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

e2e: $(DEV)  ## needs root
	$(BIN)/pytest --verbose --durations=10 -m "not full" tests/privileged tests/e2e $(ARGS)

e2e-full: $(DEV)  ## the lab tests that are too slow for CI
	$(BIN)/pytest --verbose --durations=10 -rP --show-capture=stdout -m full tests/privileged tests/e2e $(ARGS)

soak: $(DEV)
	RDMA_DRA_SOAK_KILLS=200 RDMA_DRA_SOAK_FAULTS=10000 RDMA_DRA_SOAK_SCENARIOS=2500 \
		RDMA_DRA_SOAK_RUNS=1000 $(BIN)/pytest -k soak -rP --show-capture=stdout

fuzz: $(DEV)  ## ARGS=SECONDS, for each target
	$(PIP) atheris
	for target in ttrpc grant config; do $(BIN)/python -m tests.fuzz $$target $(or $(ARGS),180) || exit; done

bench: $(DEV)  ## ARGS="--peer PATH"
	$(BIN)/python -m tests.benchmarks $(ARGS)

lint: $(DEV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python api/generate.py --check
	"$$($(BIN)/python -c 'from dra_driver.demo import binaries; print(binaries.find("actionlint"))')"

generate: $(DEV)  ## stubs, JSON Schemas and deploy/install.yaml
	$(BIN)/python api/generate.py

lock: $(DEV)
	$(LOCK) pyproject.toml -o requirements/runtime.txt
	$(LOCK) --extra dev pyproject.toml -o requirements/dev.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rdma-dra needs Python 3.11 or later: run make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(RUNTIME): pyproject.toml requirements/dev.txt | $(BIN)/pip
	@echo "Installing rdma-dra in $(VENV)"
	@$(PIP) --constraint requirements/dev.txt --editable '.[demo]'
	@touch $@

$(DEV): pyproject.toml requirements/dev.txt | $(BIN)/pip
	@echo "Installing rdma-dra and its test tools in $(VENV)"
	@$(PIP) --requirement requirements/dev.txt --editable .
	@touch $@ $(RUNTIME)

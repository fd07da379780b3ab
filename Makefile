# docs/lab.md describes the targets and their variables.
PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 3
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
AS_ROOT := $(BIN)/python -m tests.lab root
PYTEST := $(AS_ROOT) -m pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder

# RUN reaches the lab exactly as typed: neither make nor a shell expands it on the way.
override RUN := $(value RUN)
export RUN

ALL_STAGES := soak-slow soak-1.30 soak-1.31 soak-skew soak-kine soak-nodes soak-cgroups2 \
	lowest newest soak-faults
STAGES := $(ALL_STAGES)

.PHONY: test unit lint demo lab soak $(ALL_STAGES) bench image conformance

test: lint
	$(PYTEST) $(TESTS)

unit: $(VENV)/.test
	$(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=4 --no-fetch \
		--ignore=tests/e2e --ignore=tests/interop $(TESTS)

lint: $(VENV)/.test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo lab: $(VENV)/.lab
	@exec $(BIN)/python -m tests.lab $@

image: $(VENV)/.lab
	@$(BIN)/python -m tests.lab.image

# A stage that fails does not stop the rest: the soak takes hours.
soak:
	@$(MAKE) --keep-going --jobs=1 --no-print-directory $(STAGES)

soak-faults: $(VENV)/.test
	$(PYTEST) -m 'soak or not soak' tests/e2e/faults

soak-slow: $(VENV)/.test
	$(PYTEST) -m soak -rP --ignore=tests/e2e/faults

soak-1.30 soak-1.31: soak-%: $(VENV)/.test
	KUBE=$* $(PYTEST) tests/e2e

soak-skew: $(VENV)/.test
	KUBE=1.34 PROVIDER_KUBE=1.31 $(PYTEST) tests/e2e

soak-kine: $(VENV)/.test
	DATASTORE=kine $(PYTEST) -m 'soak or not soak' tests/e2e/test_cache.py tests/e2e/faults/test_restores.py

soak-nodes: $(VENV)/.test
	NODES=2 $(PYTEST) -m 'soak or not soak' tests/e2e/network tests/e2e/volumes

soak-cgroups2: $(VENV)/.lab
	$(AS_ROOT) -m tests.lab emulate bash tests/lab/cgroups2.sh

lowest: $(VENV)/lowest.txt
	$(MAKE) VENV=$(VENV)/lowest CONSTRAINTS=$< $(VENV)/lowest/.test
	$(subst $(BIN),$(VENV)/lowest/bin,$(PYTEST)) $(TESTS)

newest: $(VENV)/.lab
	$(MAKE) unit VENV=$(VENV)/newest \
		PYTHON="$$($(BIN)/python -c 'from tests.lab import tools; print(tools.newest_python())')"

$(VENV)/lowest.txt: pyproject.toml | $(BIN)/pip
	$(BIN)/python -I tests/lab/lowest.py >$@

bench: $(VENV)/.lab
	@$(MAKE) --silent $(VENV)/bench/.test VENV=$(VENV)/bench \
		PYTHON="$$($(BIN)/python -c 'from tests.lab import image; print(image.python())')"
	$(subst $(BIN),$(VENV)/bench/bin,$(AS_ROOT)) -m tests.bench $(BENCH)

conformance: $(VENV)/.test
	@$(AS_ROOT) -m tests.conformance $(CONFORMANCE)

$(VENV)/.lab $(VENV)/.test: $(VENV)/.%: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	@echo "Installing Python packages into $(VENV)"
	@$(BIN)/python -m pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$*]'
	@touch $@ $(VENV)/.lab

$(BIN)/pip:
	@$(PYTHON) tests/lab/make_venv.py $(VENV)

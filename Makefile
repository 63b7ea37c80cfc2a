PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
READY := .venv/.ready
RUN := $(BIN)/python -m dev.tools

.PHONY: test test-slow soak bench lint demo demo-ui

test: $(READY)
	$(RUN) --with pglogical --with jars -- pytest -n 2 --dist worksteal $(ARGS)

test-slow: $(READY)
	$(RUN) --with pglogical --with jars --with chromium -- pytest -m slow $(ARGS)

soak: $(READY)
	$(RUN) -- python -m tests.soak $(ARGS)

bench: $(READY)
	$(RUN) -- python -m benchmarks $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(READY)
	$(RUN) -- python -m dev.demo

demo-ui: $(READY)
	$(RUN) -- python -m dev.demo --ui $(ARGS)

$(READY): pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements-dev.txt uv
	$(BIN)/uv pip install --quiet --native-tls --compile-bytecode --python $(BIN)/python -r requirements-dev.txt -e .
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc -Isplitserve/proto=proto
PROTOS := splitserve/proto/v1/inference.proto splitserve/proto/worker/v1/worker.proto
STUBS ?= .

.PHONY: install serve test lint stubs check-stubs

install: $(INSTALLED)

# Flags go in ARGS: make serve ARGS="--prefill 0"
serve: $(INSTALLED)
	@exec $(BIN)/splitserve serve $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv-proto/.installed
	$(PROTOC) --python_out=$(STUBS) --pyi_out=$(STUBS) --grpc_python_out=$(STUBS) $(PROTOS)

check-stubs:
	@fresh=$$(mktemp -d) && trap 'rm -rf $$fresh' EXIT && $(MAKE) -s stubs STUBS=$$fresh && \
	diff -r -x __pycache__ -x __init__.py -x '*.proto' -x buf.yaml $$fresh/splitserve/proto proto \
	|| { echo "The stubs are out of date: run make stubs"; exit 1; }

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("splitserve needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@

# Stubs refuse a runtime older than their generator, so it matches the lower bounds in pyproject.toml.
.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.66.2
	@touch $@

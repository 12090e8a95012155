PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BENCHMARKS ?= serving floor step fairness splitting state families quantization speculation agent loading ranks recovery relay routers planning policy schema observing transport
BIN := .venv/bin

.PHONY: install run quick test lint bench test-gpu bench-gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@

run: install
	exec $(BIN)/disagg serve $(MODEL) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: lint
	tests/get-tools.sh $(BIN:/bin=) promtool
	$(BIN)/pytest -n 2 --dist worksteal -m 'not server' $(ARGS)

test: lint
	tests/get-tools.sh $(BIN:/bin=) promtool strace ip chromium
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

bench: install
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done

test-gpu: install
	TRITON_INTERPRET=0 $(BIN)/pytest tests/gpu $(ARGS)

bench-gpu: install
	PYTHONPATH=$(CURDIR) $(BIN)/python -m benchmarks.gpu $(ARGS)

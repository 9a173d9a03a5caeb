PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu-check

demo: .venv/installed
	$(BIN)/consensus score examples/questions.jsonl -o out/demo.jsonl --overwrite
	$(BIN)/consensus evaluate out/demo.jsonl --by topic --report out/demo.html
	$(BIN)/consensus score examples/rag.jsonl -o out/rag.jsonl --overwrite
	$(BIN)/consensus evaluate out/rag.jsonl --report out/rag.html
	@echo "The reports are in out/demo.html and out/rag.html."

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

gpu-check: .venv/installed-dev
	$(BIN)/python -m scripts.benchmarks.gpu --test --output out/gpu-check.md $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/installed

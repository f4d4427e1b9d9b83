PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# llama.cpp's idle threads would otherwise spin while another test needs their core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-fast lint

demo: $(READY)
	$(BIN)/faultscope demo

test: $(READY)
	$(PYTEST)

test-fast: $(READY)
	$(PYTEST) -m fast

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	@echo "Setting up .venv. The first time, llama.cpp is compiled: 5 to 10 minutes on two cores."
	$(PYTHON) -m venv .venv
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DGGML_BLAS=OFF $(CMAKE_ARGS)" $(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

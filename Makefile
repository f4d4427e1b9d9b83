PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# llama.cpp's idle threads would otherwise spin while another test needs their core.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-fast test-builds test-windows test-arm lint

demo: $(READY)
	$(BIN)/faultscope demo

test: $(READY)
	$(PYTEST)

test-fast: $(READY)
	$(PYTEST) -m fast

# Needs micromamba. It fetches conda-forge's builds of llama.cpp into .builds.
BUILDS := 8224 8646 9222
test-builds: $(READY) $(BUILDS:%=.builds/b%)
	FAULTSCOPE_TEST_BUILDS="$(CURDIR)/.builds" $(BIN)/pytest tests/*/test_other_builds.py

.builds/b%:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$@" --channel conda-forge "llama.cpp=$*=cpu*"

# Under Wine and qemu-user. Each sets itself up: see docs/reference/platforms.md.
test-windows test-arm: test-%:
	.ci/ports/python $* -m pytest -m fast -p no:cacheprovider
	.ci/ports/python $* .ci/ports/inject.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml
	@echo "Setting up .venv. The first time, llama.cpp is compiled: a few minutes on two cores."
	$(PYTHON) -m venv .venv
	SKBUILD_CMAKE_DEFINE="LLAVA_BUILD=OFF;CMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/cmake/only-libllama.cmake" \
		$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

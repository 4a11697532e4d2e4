PYTHON ?= python3
VENV ?= .venv
# The release that the tests run on. For another, or a CUDA build: make test TORCH=torch
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
OLDEST_VENV ?= .venv-oldest
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-oldest lint

demo: $(VENV)/.installed
	$(BIN)/noiseplan demo

test: $(VENV)/.developing
	OMP_NUM_THREADS=1 $(BIN)/pytest $(PYTEST_ARGS)

# The tests on exactly the lower bounds of pyproject.toml. On Linux, that torch is a download of about 3 GB.
test-oldest: $(OLDEST_VENV)/.oldest
	OMP_NUM_THREADS=1 $(OLDEST_VENV)/bin/pytest $(PYTEST_ARGS)

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Most installed modules are never imported, so compiling them all would only cost time.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" --editable .
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@

# Each "name>=version" becomes the constraint name==version, so bounds that cannot be installed together fail here.
$(OLDEST_VENV)/.oldest: pyproject.toml
	$(PYTHON) -m venv $(OLDEST_VENV)
	grep -oE '"[A-Za-z][A-Za-z0-9_.-]*>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(OLDEST_VENV)/bounds.txt
	$(OLDEST_VENV)/bin/pip install --quiet --constraint $(OLDEST_VENV)/bounds.txt --editable ".[dev,flower,optax]"
	touch $@

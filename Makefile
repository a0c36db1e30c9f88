PYTHON ?= python3
BIN := .venv/bin
MODEL := google/bert_uncased_L-2_H-128_A-2
PYTEST := scripts/loopback $(BIN)/python -m pytest --numprocesses 2
FAST_TESTS := $(addprefix tests/orchestrator/,config ledger schedulers search sweep test_imports.py) tests/trials/data
POSTGRES_TESTS := $(patsubst %,tests/orchestrator/tracking/test_%.py,writer store_process sync) \
	$(patsubst %,tests/orchestrator/retraining/test_%.py,job server) tests/postgres/direct.py

.PHONY: install demo test test-fast test-postgres lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11, 4) and "Python 3.11.4 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c "from huggingface_hub import snapshot_download as get; get('$(MODEL)', allow_patterns=['*.json', '*.txt', '*.safetensors'])"
	touch $@

demo: install
	HF_HUB_OFFLINE=1 $(BIN)/python -m orchestrator sweep configs/quickstart.yaml

# A file's tests share its sweeps, so they stay on one worker. The long end-to-end files are collected first,
# and keeping that order leaves short files to even out the workers at the end.
# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' hundreds of processes would compile the product.
test: install
	$(BIN)/python -m compileall -q orchestrator trials
	$(PYTEST) --dist loadfile --no-loadscope-reorder

test-fast: install
	$(PYTEST) --dist worksteal -m "not slow" $(FAST_TESTS)

# The tests of MLflow's runs and registry again: on a server with PostgreSQL, and on the database itself.
test-postgres: install
	scripts/loopback $(BIN)/python -m pytest -p tests.postgres -m "not sqlite_only" $(POSTGRES_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	scripts/loopback $(BIN)/python -m benchmarks.sweeps $(MEASURES)

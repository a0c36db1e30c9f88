PYTHON ?= python3
BIN := .venv/bin
MODEL := google/bert_uncased_L-2_H-128_A-2

.PHONY: install demo test lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c "from huggingface_hub import snapshot_download as get; get('$(MODEL)', allow_patterns=['*.json', '*.txt', '*.safetensors'])"
	touch $@

demo: install
	HF_HUB_OFFLINE=1 $(BIN)/python -m orchestrator sweep configs/quickstart.yaml

test: install
	scripts/loopback $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	scripts/loopback $(BIN)/python -m benchmarks.sweeps $(MEASURES)

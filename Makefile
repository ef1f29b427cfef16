PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart install test lint parity peers

quickstart: install
	$(BIN)/siglip train quickstart --workdir runs/quickstart

install: .venv/installed

test: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not parity"

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# transformers and open_clip, for `make parity` and the benchmarks. They take several GB.
peers: .venv-peers/installed

parity: install peers
	$(BIN)/pytest -m parity

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "siglip_jax needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet torch torchvision transformers sentencepiece \
		protobuf open_clip_torch pandas webdataset braceexpand
	touch $@

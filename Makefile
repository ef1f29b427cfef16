PYTHON ?= python3
TRITON_PYTHON ?= $(PYTHON)
BIN := .venv/bin
# Without a network namespace the bucket's tests are skipped, unless REQUIRE_BUCKET is set.
CAN_ISOLATE = $(or $(REQUIRE_BUCKET),$(shell tests/isolated.sh echo yes 2>/dev/null))

.PHONY: quickstart install test local-tests bucket lint parity peers triton bench slurm check-gpu wheels

quickstart: install
	$(BIN)/siglip train quickstart --workdir runs/quickstart

install: .venv/installed

# Side by side, since the bucket's tests mostly wait.
test: install
	@$(MAKE) --no-print-directory triton || echo "No Triton server here: its tests will be skipped."
	@$(MAKE) --no-print-directory -j 2 local-tests $(if $(CAN_ISOLATE),bucket)

local-tests: install
	$(BIN)/pytest -n 2 --dist loadgroup -m "not parity and not slurm$(if $(CAN_ISOLATE), and not bucket)"

# Through the real clients to a bucket and to trackers, in a network namespace that has only loopback.
bucket: install
	tests/isolated.sh $(BIN)/pytest -n 2 --dist loadgroup --quiet tests/bucket tests/trackers

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# transformers and open_clip, for `make parity` and the benchmarks. They take several GB.
peers: .venv-peers/installed

# NVIDIA's Triton server. It needs Linux with glibc 2.35+, and NumPy 1, which ends at Python 3.12.
triton: .venv-triton/installed

# Rewrites the tables of docs/performance.md, in about two hours on two cores.
bench: install peers triton
	$(BIN)/python benchmarks/suite.py

parity: install peers
	$(BIN)/pytest -m parity

# Jobs under real Slurm daemons that see no network. Needs root and Debian's packages of Slurm.
slurm: install
	REQUIRE_SLURM=1 tests/isolated.sh $(BIN)/pytest -m slurm tests/scripts

# With the Python that has JAX for CUDA. It installs nothing, so it needs no network.
check-gpu:
	$(PYTHON) benchmarks/check_device.py

# For a GPU machine without a network: what training needs, and a JAX image is likely to lack.
WHEELS ?= array_record braceexpand cloudpickle cykooz-resizer draccus grain mergedeep portpicker \
	simplejpeg tensorboardX toml
WHEELS_PYTHON ?= 3.12
wheels:
	rm -rf dist/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest dist/wheels \
		--python-version $(WHEELS_PYTHON) --platform manylinux2014_x86_64 \
		--platform manylinux_2_27_x86_64 --platform manylinux_2_28_x86_64 $(WHEELS)

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "siglip_jax needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet torch torchvision transformers sentencepiece \
		protobuf open_clip_torch pandas "webdataset<=0.2.86" braceexpand
	touch $@

.venv-triton/installed:
	$(TRITON_PYTHON) -m venv --clear .venv-triton
	.venv-triton/bin/python -m pip install --quiet --only-binary :all: --no-deps "numpy<2" \
		nvidia-pytriton==0.7.0
	touch $@

# Each target makes .venv first. `make test VENV=` uses $(PYTHON) as it is, and installs nothing.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

RUN := $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
READY := $(if $(VENV),$(VENV)/.ready)
# Each core has a worker, so libraries get one thread. Tests that compile lie together, so idle workers steal.
PYTEST := OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 $(RUN) -m pytest -n auto --maxprocesses 16 --dist worksteal
# NVIDIA ships its wheels for Linux, not macOS.
EXTRAS := hub,notebooks,dev
ifeq ($(shell uname -s),Linux)
EXTRAS := cuda,$(EXTRAS)
CUDA12 := $(if $(VENV),.venv-cuda12)
endif

.PHONY: demo test test-quick test-gpu test-slow test-peers lint memcheck

demo: $(READY)
	$(RUN) -m nvfp4 demo $(ARGS)

test: $(READY)
	$(PYTEST) $(ARGS)

test-quick: $(READY)
	$(PYTEST) -m 'not (slow or lengthy or emulated or gpu)' $(ARGS)

test-gpu: $(READY)
	$(PYTEST) -m 'gpu and not slow' $(ARGS)

test-slow: $(READY) $(CUDA12:%=%/.ready)
	$(CUDA12:%=NVFP4_CUDA12_PYTHON=%/bin/python) $(PYTEST) -m slow $(ARGS)

# Two CUDA toolkits cannot share an environment.
.venv-cuda12/.ready: pyproject.toml
	$(PYTHON) -m venv .venv-cuda12
	.venv-cuda12/bin/python -m pip install --quiet --editable '.[cuda12]'
	touch $@

# The other libraries pin versions of their own, so they get their own environment.
test-peers: .venv-peers/.ready
	.venv-peers/bin/python -m pytest tests/peers $(ARGS)

.venv-peers/.ready: pyproject.toml tests/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --editable . pytest pytest-timeout hypothesis \
		-r tests/peers/requirements.txt
	touch $@

lint: $(READY)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy -p nvfp4
	$(RUN) -c 'from importlinter.cli import lint_imports_command as main; main()' --no-cache

# Copies of NumPy arrays, and torch tensors with caching off, have no pool around them to hide an overrun.
# Graphs and the allocator's statistics need that caching, so their tests are left out.
# API errors are off because cuda-bindings probes the driver for functions that it may lack.
# Host backtraces keep Python's frames alive, and so the weights that a test expects to be freed.
# JAX by itself crashes the sanitizer, so its tests are left out. Each worker may need a connection.
memcheck: $(READY)
	compute-sanitizer --tool memcheck --report-api-errors no --show-backtrace device \
		--target-processes all --max-connections 64 --error-exitcode 1 \
		env PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(RUN) -m pytest -m gpu \
		tests/cuda_kernels/test_kernels.py tests/nvfp4/api/test_pitfalls.py tests/nvfp4/api/test_quantize.py \
		tests/nvfp4/api/test_weights.py tests/nvfp4/api/test_operations.py tests/nvfp4/api/test_grouped.py \
		tests/nvfp4/api/test_nvfp4_results.py tests/nvfp4/api/test_blocks.py \
		tests/cuda_kernels/test_formats.py tests/nvfp4/api/test_formats.py tests/nvfp4/backends/test_lifetimes.py \
		-k "not graph and not capture and not workspace and not jax" $(ARGS)

ifneq ($(VENV),)
$(READY): pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit("nvfp4 needs Python 3.11 or later: set PYTHON" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet --editable '.[$(EXTRAS)]'
	touch $@
endif

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
READY := $(VENV)/.ready
OLDEST := $(VENV)-oldest
PYTEST := -m pytest -n auto --maxprocesses 12 $(PYTEST_FLAGS)

.PHONY: demo test test-all test-oldest-torch test-gpu sanitize stress lint benchmark

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python $(PYTEST) -m "not slow and not gpu"

test-all: test
	$(BIN)/python $(PYTEST) -m "slow or gpu"

# Dynamo's graphs, symbolic sizes and the dispatcher's rules for autograd change between releases.
test-oldest-torch: $(OLDEST)/.ready
	$(OLDEST)/bin/python $(PYTEST) tests/compiler/test_backend*.py tests/compat \
		tests/ops/functions/test_fp8.py \
		tests/ops/dispatch/test_torch_integration.py::test_a_step_is_the_same_through_the_dispatcher_and_around_it
	$(OLDEST)/bin/python $(PYTEST) tests/ops/dispatch/test_torch_integration.py -m "not gpu" \
		-k "(opcheck or compiled) and (attention or gdpa)"

test-gpu: $(READY)
	$(BIN)/python $(PYTEST) -m gpu --require-gpu

# Without its own allocation for each tensor, an overrun would land inside PyTorch's pool unseen.
# The host's backtraces would keep Python's frames, and so every tensor, until the GPU is full.
sanitize: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no \
		--error-exitcode 1 --kernel-name kns=normfuse --show-backtrace device \
		$(BIN)/python -m pytest -m "sanitize and gpu" --require-gpu

# The replays and the timings need the GPU to themselves.
ALONE := tests/stress/test_replays.py tests/stress/test_scale.py
stress: $(READY)
	$(BIN)/python $(PYTEST) --require-gpu -rP tests/stress $(addprefix --ignore ,$(ALONE))
	$(BIN)/python -m pytest --require-gpu -rP $(ALONE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m benchmarks

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable .
	touch $@

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $(INSTALLED) $@

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable . torch==2.11.0 hypothesis pytest-xdist
	touch $@

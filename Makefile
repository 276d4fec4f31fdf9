PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)-oldest
READY := $(VENV)/.ready

.PHONY: demo test test-oldest-torch test-gpu sanitize stress lint benchmark

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(BIN)/python -m pytest -n auto --maxprocesses 12 $(PYTEST_FLAGS)

# The backend reads Dynamo's graphs, whose spelling changes between releases.
test-oldest-torch: $(READY)
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --quiet --editable . torch==2.11.0 hypothesis pytest-xdist
	$(OLDEST)/bin/python -m pytest -n auto --maxprocesses 12 tests/test_backend*.py

test-gpu:
	$(MAKE) test PYTEST_FLAGS=--require-gpu

# Without its own allocation for each tensor, an overrun would land inside PyTorch's pool unseen.
sanitize: $(READY)
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no \
		--error-exitcode 1 --kernel-name kns=normfuse $(BIN)/python -m pytest -m sanitize --require-gpu

# The replays and the timings need the GPU to themselves.
ALONE := tests/stress/test_replays.py tests/stress/test_scale.py
stress: $(READY)
	$(BIN)/python -m pytest --require-gpu -rP -n auto --maxprocesses 12 tests/stress \
		$(addprefix --ignore ,$(ALONE))
	$(BIN)/python -m pytest --require-gpu -rP $(ALONE)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

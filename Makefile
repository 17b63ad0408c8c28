PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test stress bench gpu

demo: .venv/has-demo
	$(BIN)/python -m examples.demo $(ARGS)

# Idle threads that spin would take the cores from the other test processes.
test: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

stress: .venv/has-dev
	$(BIN)/python -m tests.stress

bench: .venv/has-dev
	for name in cpu shapes calls table layouts positions model packing streaming cli; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

# In the environment at hand, because a GPU machine has its own torch and often no network.
gpu:
	PYTHONPATH=src:$$PYTHONPATH OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 14 tests/rotary \
		-k 'triton or cuda or test_gpu'
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST_PYTHON ?= 3.15
OLDEST_PYTHON ?= 3.14
VLLM ?= 0.36.0

.PHONY: demo test test-newest test-oldest test-engines stress bench gpu

demo: $(VENV)/has-demo
	$(BIN)/python -m examples.demo $(ARGS)

# Idle threads that spin would take the cores from the other test processes.
test: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 8 $(ARGS)

# Both need micromamba, which gets Python and uv from conda-forge.
test-newest: .venv-newest/bin/uv
	$< pip install --quiet --python .venv-newest --upgrade --editable '.[dev]'
	touch .venv-newest/has-demo .venv-newest/has-dev
	$(MAKE) demo test VENV=.venv-newest

# The second install adds the test tools, and leaves the versions of the first alone.
test-oldest: .venv-oldest/bin/uv
	$< pip install --quiet --python .venv-oldest --upgrade --resolution lowest-direct --editable '.[hf,plot]'
	$< pip install --quiet --python .venv-oldest --editable '.[dev]'
	touch .venv-oldest/has-demo .venv-oldest/has-dev
	$(MAKE) demo test VENV=.venv-oldest

# vLLM comes without its own pins, which would bring another torch and several GB of GPU libraries.
test-engines:
	$(MAKE) .venv-engines/has-dev VENV=.venv-engines
	.venv-engines/bin/pip install --quiet --no-warn-conflicts --requirement tests/engines/requirements.txt
	.venv-engines/bin/pip install --quiet --no-deps vllm==$(VLLM)
	.venv-engines/bin/pytest -q tests/engines $(ARGS)

stress: $(VENV)/has-dev
	$(BIN)/python -m tests.stress

bench: $(VENV)/has-dev
	for name in cpu shapes calls table layouts positions model deduplication long_video streaming sweep cli; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

# In the environment at hand, because a GPU machine has its own torch and often no network.
gpu:
	PYTHONPATH=src:$$PYTHONPATH OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --maxprocesses 14 tests/rotary \
		-k 'triton or cuda or test_gpu'
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.deduplication --device cuda --layers 28 --models qwen narrow
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks.long_video --device cuda --layers 28 --seconds 5

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

.venv-newest/bin/uv:
	micromamba create --quiet --yes --prefix ./.venv-newest --channel conda-forge python=$(NEWEST_PYTHON) pip uv

.venv-oldest/bin/uv:
	micromamba create --quiet --yes --prefix ./.venv-oldest --channel conda-forge python=$(OLDEST_PYTHON) pip uv

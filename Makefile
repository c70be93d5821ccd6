PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN = $(VENV)/bin
CUDA_VENV ?= .venv-cuda
CUDA_TESTS ?= cuda and not slow
WHEELS ?= wheels
WHEELS_PYTHON ?= 3.12
RESULTS ?= cuda-results

.PHONY: demo test test-slow lint test-simulated test-cuda cuda-wheels pass-results test-versions docs suite

demo: $(VENV)/.installed
	$(BIN)/torchtidy run -o demo-report.html -o demo-report.json examples/train_demo.py
	$(BIN)/python examples/optimize_demo.py
	$(BIN)/torchtidy fix examples/train_demo.py

test: lint
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-slow: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy torchtidy patterns

# The CUDA tests, with a CUDA build of torch (6 GB) and no GPU. Needs x86-64 Linux and g++.
test-simulated: $(CUDA_VENV)/.installed-cuda
	$(CUDA_VENV)/bin/python -m tests.simulated_gpu -m pytest -n 2 --dist loadfile -m '$(CUDA_TESTS)'

# Everything that needs a real GPU, with the torch that $(PYTHON) has and no network, in under 8 minutes.
# SIMULATE=1 rehearses it on the simulated GPU. CHECKS passes names and options on.
test-cuda:
	$(PYTHON) -m benchmarks.gpu.environment install '$(WHEELS)' .venv-gpu
	.venv-gpu/bin/python $(if $(SIMULATE),-m tests.simulated_gpu) -m benchmarks.gpu --out '$(RESULTS)' $(CHECKS)

# What test-cuda installs, for a machine whose Python is $(WHEELS_PYTHON).
cuda-wheels:
	$(PYTHON) -m benchmarks.gpu.environment download '$(WHEELS)' $(WHEELS_PYTHON)

# GPU_RESULTS=cuda-results only adds a card's times. PASSES names the passes, by default all.
pass-results: $(CUDA_VENV)/.installed-cuda
	$(CUDA_VENV)/bin/python -m benchmarks.pass_results $(if $(GPU_RESULTS),--gpu '$(GPU_RESULTS)') $(PASSES)
	$(CUDA_VENV)/bin/python docs/generate.py

# The oldest and the newest that we support. `make test` covers the one between.
test-versions:
	$(MAKE) suite PYTHON=python3.10 TORCH='2.8.*' VENV=.venv-oldest
	$(MAKE) suite PYTHON=python3.13 TORCH='2.16.*' VENV=.venv-newest

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

suite: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist loadfile

$(VENV)/.installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'torch==$(TORCH)' --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet 'torch==$(TORCH)' --editable '.[dev]'
	touch $@

$(CUDA_VENV)/.installed-cuda: setup.cfg
	test -x $(CUDA_VENV)/bin/python || $(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 --editable '.[dev]'
	touch $@

# Each target sets up what it needs in .venv. Only the Python of .python-version is assumed.
PYTHON ?= python3
BIN := .venv/bin
# Set these to existing interpreters, and test-gpu and bench-gpu build no environment.
# GPU_PYTHON needs the `dev` extra's packages, and PEERS_PYTHON needs pfl and this project's dependencies.
GPU_PYTHON ?= $(BIN)/python
PEERS_PYTHON ?= .venv-peers/bin/python
GPU_ENVIRONMENT := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),.venv/dev-installed)
PEERS_ENVIRONMENT := $(if $(filter .venv-peers/bin/python,$(PEERS_PYTHON)),.venv-peers/installed)

.PHONY: demo recipe cross-silo hospitals keyboard test lint bench test-gpu bench-gpu require-gpu

demo: ARGS = --clients-per-round 300 --clip-norm 0.35 --server-momentum 0.75
demo: .venv/report-installed
	$(BIN)/python examples/mnist_dp/train.py $(ARGS)

recipe: .venv/pld-installed .venv/report-installed
	$(BIN)/python examples/mnist_dp/recipe.py $(ARGS)

cross-silo: .venv/network-installed
	$(BIN)/python examples/cross_silo/run.py $(ARGS)

hospitals: .venv/examples-installed
	$(BIN)/python examples/hospitals/train.py $(ARGS)

keyboard: .venv/examples-installed
	$(BIN)/python examples/keyboard/train.py $(ARGS)

# The tests start dozens of interpreters, which should not each compile the package.
test: export PYTHONDONTWRITEBYTECODE =
test: .venv/dev-installed
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench-installed $(PEERS_ENVIRONMENT)
	$(BIN)/python benchmarks/compare.py --peers $(PEERS_PYTHON) $(ARGS)
	$(BIN)/python benchmarks/masking.py
	$(BIN)/python benchmarks/network.py

test-gpu bench-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

require-gpu: $(GPU_ENVIRONMENT)
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"Error: this target needs a CUDA GPU, and torch {torch.__version__} in {sys.executable} finds none")'

test-gpu: export PYTHONDONTWRITEBYTECODE =
test-gpu: require-gpu
	OMP_NUM_THREADS=1 $(GPU_PYTHON) -m pytest --numprocesses auto --maxprocesses 8 -k "cuda or gpu" --tb=short $(ARGS)

bench-gpu: require-gpu $(PEERS_ENVIRONMENT)
	$(GPU_PYTHON) benchmarks/compare.py --device cuda --peers $(PEERS_PYTHON) --contenders pfl stacked feddl floor $(ARGS)

# The peers get the same Python and torch, so that the comparison is between frameworks. pfl declares only older Pythons.
.venv-peers/installed: benchmarks/peers.txt .venv/bench-installed
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --ignore-requires-python -r benchmarks/peers.txt $$($(BIN)/pip freeze | grep -E '^(torch|torchvision)==')
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[$*]"
	touch $@

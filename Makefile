PYTHON ?= python3
# The torch release that the tests run on; any from 2.11 is supported. One that .venv has already is kept,
# unless you set this.
TORCH ?= torch==2.13.0
CONFIG ?= configs/webshop.yaml
EXTRAS ?=
ARGS ?=

BIN := .venv/bin
INSTALL = $(BIN)/pip install
comma := ,

.PHONY: run install test pytest test-guards test-slow gpu-test gpu-fit gpu-memory gpu-speed bench bench-decoding bench-passes lint dev

run: install
	$(BIN)/python -m recipe fit --config $(CONFIG) $(ARGS)

install: .venv/installed $(addprefix .venv/extra-,$(subst $(comma), ,$(EXTRAS)))

# Compiling every installed module takes minutes, so the tests cache only those that they import.
unexport PYTHONDONTWRITEBYTECODE
dev: INSTALL += --no-compile
dev: install .venv/extra-dev .venv/vllm-wheel

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint pytest

pytest: dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(ARGS)

test-guards: dev
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile -m 'guard and not slow' $(ARGS)

# ALFWorld's tests skip under `make test`, because its planner takes minutes to compile.
test-slow: dev .venv/extra-alfworld
	$(BIN)/pytest -m 'slow or not slow' tests/envs/alfworld
	$(BIN)/pytest -m 'slow or guard' --ignore=tests/envs/alfworld $(ARGS)

bench: install .venv/extra-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-decoding: install
	$(BIN)/python -m benchmarks.decoding $(ARGS)

bench-passes: dev
	$(BIN)/python -m benchmarks.passes $(ARGS)

gpu-test: gpu-fit gpu-memory gpu-speed

gpu-fit: dev
	$(BIN)/python -m benchmarks.gpu_fit --card_gib=12
	$(BIN)/pytest -m gpu

gpu-memory: install
	$(BIN)/python -m benchmarks.memory measure --model=qwen2.5-3b-shape --card_gib=8
	$(BIN)/python -m benchmarks.memory measure --model=qwen2.5-7b-shape --card_gib=12
	$(BIN)/python -m benchmarks.memory measure --model=qwen3-1.7b-shape --card_gib=12 --auto=true

gpu-speed: dev
	$(BIN)/python -m benchmarks.decoding --model=qwen3-1.7b-shape
	$(BIN)/python -m benchmarks.speed --model=qwen3-1.7b-shape --workloads=[short,long] $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(if $(filter file,$(origin TORCH)),$(BIN)/pip show torch >/dev/null 2>&1 ||) $(INSTALL) "$(TORCH)"
	$(INSTALL) -e .
	touch $@

# The tests read vLLM's signatures from its wheel. Installing it would replace torch with a CUDA build.
.venv/vllm-wheel: | $(BIN)/pip
	$(BIN)/pip download --no-deps --only-binary=:all: --platform=manylinux_2_28_x86_64 --dest=$@.partial vllm==0.33.0
	mv $@.partial $@

.venv/extra-%: .venv/installed
	$(INSTALL) -e ".[$*]"
	touch $@

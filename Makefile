PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: setup train test test-faults test-installs lint dist gpu-check

setup: $(READY)

$(READY): pyproject.toml setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

# The synthetic log's best model comes in its third epoch.
FLAGS ?= --train.epochs 3
GPUS = $(shell $(BIN)/python -c "import torch; print(torch.cuda.device_count())")

# Two ranks cannot share one GPU.
train: $(READY)
	$(BIN)/torchx run dist.ddp -j 1x$(if $(filter 1,$(GPUS)),1,2) aefs_rec/train.py $(FLAGS)

test: $(READY)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

test-faults: $(READY)
	$(BIN)/pytest -m faults

# Each torch first, as a user has it. They take about 6 GB each.
TORCHES ?= 2.11 2.12 2.14
INSTALL_TESTS ?= tests/module
test-installs:
	set -e; for torch in $(TORCHES); do \
		env=.venv-$$torch; $(PYTHON) -m venv $$env; \
		$$env/bin/python -m pip install --quiet "torch==$$torch.*" pytest; \
		$$env/bin/python -m pip install --quiet .; \
		$$env/bin/python -c "import torch; assert torch.__version__.startswith('$$torch.')"; \
		$$env/bin/aefs train --train.max-steps 20 --out $$(mktemp -d); \
		$$env/bin/python -m pytest -q $(INSTALL_TESTS); done

# Installs nothing. It runs in the active environment, or in .venv if only that has TorchRec.
HAS_TORCHREC = $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torchrec') or '')")
gpu-check:
	$(or $(if $(HAS_TORCHREC),,$(wildcard $(BIN)/python)),$(PYTHON)) -m benchmarks.gpu_check $(CHECK_FLAGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

FBGEMM = $(shell $(BIN)/python -c "from importlib.metadata import version; print(version('torchrec')[:3])")
dist: $(READY)
	rm -rf dist build
	AEFS_FBGEMM=wheel $(BIN)/python -m build --outdir dist --wheel .
	if $(BIN)/python -m pip show --quiet fbgemm-gpu-cpu; then \
		$(BIN)/python -m build --outdir dist --wheel packaging/fbgemm-gpu-$(FBGEMM); fi

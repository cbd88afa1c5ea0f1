# `demo`, `test`, `bench`, `lint` and `docs` set up $(VENV) themselves. `check-gpu` uses $(PYTHON) as it is, offline.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)
NATIVE := $(wildcard csrc/*/* tests/cuda/emulation/*)
GPU := PYTHONPATH=$(CURDIR)/build/gpu $(PYTHON)

.PHONY: demo test bench lint docs check-gpu

demo: $(VENV)/installed
	$(BIN)/python -m url_models demo --out demo

# Two processes share the cores, so their idle threads must sleep and not spin.
test: $(VENV)/installed
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -p no:benchmark $(ARGS)

bench: $(VENV)/installed
	$(BIN)/python -m pytest bench/ $(ARGS)

lint: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --requirement requirements-lint.txt
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --requirement docs/requirements.txt
	$(BIN)/python -m mkdocs build --strict

check-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	FASTKERNELS_CUDA=1 TORCH_CUDA_ARCH_LIST=$$($(PYTHON) -c "import torch; print(*{'%d.%d' % \
	  torch.cuda.get_device_capability(each) for each in range(torch.cuda.device_count())})" | tr ' ' ';') \
	  $(PYTHON) setup.py --quiet build_ext --build-lib build/gpu
	$(GPU) -m fastkernels
	$(GPU) -m pytest -q -k "gpu0 or test_gpu"
	for tool in memcheck racecheck synccheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=$(CURDIR)/build/gpu compute-sanitizer --tool $$tool \
	    --error-exitcode 1 --kernel-name kns=2fk $(PYTHON) -m tests.cuda.every_kernel cuda || exit 1; done
	$(GPU) -m pytest -q bench/ -k cuda --no-compile --figures build/gpu

$(VENV)/installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install ".[test]"
	touch $@

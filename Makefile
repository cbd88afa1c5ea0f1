# `demo`, `test`, `bench`, `lint` and `docs` set up $(VENV) themselves. The `gpu-` targets use $(PYTHON) as it is, offline.
PYTHON ?= python3
VENV ?= .venv
FIGURES ?= build/gpu
BIN := $(VENV)/bin
SOURCES := setup.py pyproject.toml CMakeLists.txt $(wildcard csrc/*/*)
NATIVE := $(wildcard csrc/*/* tests/cuda/emulation/*)
OUR_KERNELS := --kernel-name kns=2fk
GPU := PYTHONPATH=$(CURDIR)/build/gpu $(PYTHON)

.PHONY: demo test bench lint docs gpu-build gpu-test gpu-sanitize gpu-bench check-gpu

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
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

docs: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --requirement docs/requirements.txt
	$(BIN)/python -m mkdocs build --strict

gpu-build: build/gpu/built
	$(GPU) -m fastkernels

gpu-test: build/gpu/built
	$(GPU) -m pytest -q tests -k "gpu0 or test_gpu" $(ARGS)

# Each tool runs even if an earlier one fails. Racecheck itself crashes in cuBLAS if it is told to watch only our kernels.
gpu-sanitize: build/gpu/built
	status=0; for tool in "memcheck $(OUR_KERNELS)" racecheck "synccheck $(OUR_KERNELS)"; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 PYTHONPATH=$(CURDIR)/build/gpu timeout 420 compute-sanitizer --tool $$tool \
	    --error-exitcode 1 $(PYTHON) -m tests.cuda.every_kernel cuda \
	    || { echo "$$tool ended with status $$?"; status=1; }; done; exit $$status

gpu-bench: build/gpu/built
	$(GPU) -m pytest -q bench/ -k cuda:0 --minutes 7 --figures $(FIGURES) $(ARGS)

check-gpu:
	$(MAKE) --keep-going --jobs=1 gpu-build gpu-test gpu-sanitize gpu-bench

build/gpu/built: $(SOURCES)
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	FASTKERNELS_CUDA=1 TORCH_CUDA_ARCH_LIST=$$($(PYTHON) -c "import torch; print(*{'%d.%d' % \
	  torch.cuda.get_device_capability(each) for each in range(torch.cuda.device_count())})" | tr ' ' ';') \
	  $(PYTHON) setup.py --quiet build_ext --build-lib build/gpu
	touch $@

$(VENV)/installed: $(SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install ".[test]"
	touch $@

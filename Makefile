PYTHON ?= python3
VENV ?= .venv

# The GPU extra that suits the driver, if there is one. `make GPU=` does without.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9]*\).*/\1/p')
CARDS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null)
# CUDA 13 has dropped Volta, whose compute capability is 7.0.
GPU ?= $(if $(filter-out 9 10 11,$(CUDA)),$(if $(filter 12,$(CUDA))$(filter 7.0,$(CARDS)),cu12,cu13))
COMMA := ,
EXTRAS := dev$(if $(GPU),$(COMMA)$(GPU)$(COMMA)benchmark)
INSTALLED := $(VENV)/installed-$(or $(GPU),cpu)
CUDA12 := $(VENV)/cuda12
INSTALL ?= $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: install demo test test-quick test-simulated test-gpu test-on-gpu test-on-host kernels faults chains programs hard loops upstream races memcheck lint docs benchmark

demo: $(INSTALLED)
	@$(VENV)/bin/graphmgpu demo

install: $(INSTALLED)

test: $(INSTALLED) $(CUDA12)
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

QUICK := OPENBLAS_NUM_THREADS=1 GRAPHMGPU_TEST_EXAMPLES=3 GRAPHMGPU_TEST_CHAINS=5 $(VENV)/bin/python -m pytest \
  $(addprefix tests/,algorithms api arrays drivers graph plan report)
SLOW := real_matrices or test_accuracy or test_lifetime or fill_the_kernels or lapacks_kinds

test-quick: $(INSTALLED)
	$(QUICK) tests/program -n 2 --dist worksteal -k "not (cpu or cuda or $(SLOW))" $(ARGS)

test-simulated: $(INSTALLED) $(CUDA12)
	$(QUICK) tests/backends/test_simulated_gpu.py --simulated-gpu \
	  -k "(nocluster or cupy_operands or simulated_gpu or two_stages) and not ($(SLOW))" $(ARGS)

# Tests that need the whole GPU run alone. BLAS's waiting threads would take each other's cores.
test-gpu: export OPENBLAS_NUM_THREADS ?= 2
test-gpu: export OPENBLAS_THREAD_TIMEOUT ?= 4
# Workers ask CUDA for 32 queues. With its usual 8, they start in a quarter of the time.
test-gpu: export CUDA_DEVICE_MAX_CONNECTIONS ?= 8
test-gpu: $(INSTALLED)
	$(MAKE) --jobs 2 --keep-going --output-sync test-on-gpu test-on-host
	$(VENV)/bin/python -m pytest --require-gpu -m whole_gpu

# Six processes side by side fail to make their CUDA contexts.
test-on-gpu:
	$(VENV)/bin/python -m pytest --require-gpu -n 5 --dist worksteal -m "not whole_gpu and not host" \
	  -k "gpu or not cpu" $(ARGS)

test-on-host:
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/python -m pytest -n 2 --dist worksteal -m host \
	  -k "gpu or not cpu" $(ARGS)

kernels: $(CUDA12)
	PYTHONPATH=$(CUDA12) $(VENV)/bin/python tests/kernels.py

# Apart from the environment, and for CUDA 12, which compiles for the widest range of cards.
$(CUDA12): | $(INSTALLED)
	$(INSTALL) --no-deps --no-compile --target $@ 'cupy-cuda12x==14.2.*' \
	  'nvidia-cuda-nvrtc-cu12==12.9.*' 'nvidia-cuda-runtime-cu12==12.9.*' \
	  cuda-pathfinder 'dask-cuda==26.10.*'

faults: $(INSTALLED)
	GRAPHMGPU_TEST_FAULTS=50 $(VENV)/bin/python -m pytest tests/runtime/test_losses.py -k random_moments -s

chains: $(INSTALLED)
	GRAPHMGPU_TEST_CHAINS=2000 $(VENV)/bin/python -m pytest -n 2 tests/api/test_chains.py $(ARGS)

programs: $(INSTALLED)
	GRAPHMGPU_TEST_PROGRAMS=5000 $(VENV)/bin/python -m pytest -n 2 tests/arrays/test_random_programs.py $(ARGS)

hard: $(INSTALLED)
	GRAPHMGPU_TEST_HARD=200 $(VENV)/bin/python -m pytest -n 2 tests/algorithms/test_hard_matrices.py -k small $(ARGS)

loops: $(INSTALLED)
	GRAPHMGPU_TEST_STEPS=2000 $(VENV)/bin/python -m pytest tests/graph/test_growth.py -k long_loop -s

upstream: $(INSTALLED)
	$(VENV)/bin/python tests/upstream.py $(ARGS)

races: $(INSTALLED)
	$(VENV)/bin/python -m pytest --require-gpu -n 5 -o usefixtures=delayed_streams -k nocluster \
	  tests/algorithms tests/api $(ARGS)

# Looking for a GPU asks the driver for a context that may not exist, which would count as an error.
MEMCHECK := compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
  $(VENV)/bin/python -m pytest --no-pool

memcheck: $(INSTALLED)
	$(MEMCHECK) \
	  -k "sparse and not (cpu or cuda or pool or fills)" $(ARGS)
	$(MEMCHECK) \
	  tests/backends/test_int8_cuda.py tests/backends/test_small_solve.py tests/backends/test_panel_lu.py \
	  tests/algorithms/test_two_stages.py::test_any_order \
	  tests/backends/test_gpu.py::test_the_order_of_rows_after_swaps $(ARGS)

lint: $(INSTALLED)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo --no-cache

docs: $(INSTALLED)
	$(VENV)/bin/python -m sphinx --fail-on-warning --fresh-env --quiet docs build/site

benchmark: $(INSTALLED)
	$(VENV)/bin/python -m benchmarks --write docs/performance.md --write docs/scaling.md $(ARGS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[$(EXTRAS)]'
	@touch $@

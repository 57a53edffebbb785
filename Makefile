# Each target first sets up its environment, if that has not been done.
#
#   make test TESTS=tests/gpu JOBS=0                   some tests only, one at a time
#   make test TORCH=torch==2.12.1                      another build of torch, in a new .venv
#   make test-newest NEWEST=path/to/python             an environment that is already there; likewise OLDEST
PYTHON ?= python3
TORCH ?= torch==2.13.0
JOBS ?= 2
BIN := .venv/bin

# The two ends of the versions that pyproject.toml allows.
NEWEST ?= .venv-newest/bin/python
OLDEST ?= .venv-oldest/bin/python
VERSIONS_newest := torch==2.14.1 torchvision==0.29.1
VERSIONS_oldest := $(shell sed -nE 's/^ *"(torch|lightning)>=([0-9.]+)",$$/\1==\2/p' pyproject.toml)
# The interpreter of that torch's Triton, in which the tests run our kernels, fails on later versions of NumPy.
VERSIONS_oldest += 'numpy<2.4'

# The tests marked `gpu` have processes of their own, since the pretend device cannot be taken out again. They run on a
# real GPU if there is one, and say why if they skip. Status 5 means that TESTS has no test of that kind.
define run_tests
	PYTHONPATH="$(CURDIR)" $(1) -m pytest -n $(JOBS) -m "not gpu" $(TESTS) || test $$? = 5
	PYTHONPATH="$(CURDIR)" $(1) -m pytest -n $(JOBS) -m gpu -p tests.pretend_cuda -rfEs $(TESTS) || test $$? = 5
endef

# The dashboard's tests need a browser: the system's, or else playwright's own.
install_browser = command -v chromium || (apt-get update -qq && apt-get install -qq --yes chromium) \
	|| $(@D)/bin/playwright install chromium

.PHONY: demo test test-newest test-oldest test-deepspeed ecosystem lint install-check gpu-check

demo: .venv/installed
	$(BIN)/pergrad demo

test: .venv/dev
	$(call run_tests,$(BIN)/python)

test-newest: $(if $(filter file,$(origin NEWEST)),.venv-newest/dev)
	$(call run_tests,$(NEWEST))

test-oldest: $(if $(filter file,$(origin OLDEST)),.venv-oldest/dev)
	$(call run_tests,$(OLDEST))

test-deepspeed: .venv-deepspeed/installed
	PYTHONPATH="$(CURDIR)/.venv-deepspeed" $(BIN)/python -m pytest tests/integration/test_sharded.py

# Each library gets an environment of its own, on top of the one that has torchvision. LIBRARIES chooses some.
ecosystem: $(if $(filter file,$(origin NEWEST)),.venv-newest/dev)
	$(NEWEST) -m benchmarks.ecosystem $(LIBRARIES)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# This one installs nothing, and uses the Python that is active.
gpu-check:
	$(PYTHON) -m benchmarks.gpu

install-check: .venv/dev
	.ci/install-check $(BIN)/python

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/dev: .venv/installed
	$(BIN)/pip install --quiet $(TORCH) --editable '.[dev]'
	$(install_browser)
	touch $@

# It has a folder of its own, since accelerate would import it in every test.
.venv-deepspeed/installed: .venv/dev
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --upgrade --no-deps --target $(@D) 'deepspeed==0.20.*' \
		einops hjson msgpack ninja py-cpuinfo
	touch $@

.venv-%/dev: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(VERSIONS_$*) --editable '.[dev]'
	$(install_browser)
	touch $@

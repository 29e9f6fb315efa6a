# Every target sets up .venv by itself. docs/contributing.md describes them.

PYTHON ?= python3
LEVEL ?= 1
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
CMAKE = PATH="$(BIN):$$PATH" cmake
# -U forgets the options of the last run, so that the environment alone decides.
CONFIGURE = -G Ninja -U 'NVTE_*' -DPython_EXECUTABLE="$(BIN)/python"
# Handed out in large lots, the slow Triton tests at the end would all fall to one worker.
WORKERS = -n $(JOBS) --maxprocesses 8 --maxschedchunk 32
CXX_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

EXTRAS_build := build
EXTRAS_demo := build,examples
EXTRAS_test := build,examples,jax,test
EXTRAS_clients := clients
EXTRAS_lint := dev,examples,jax
EXTRAS_all := build,clients,dev,examples,jax,test

.PHONY: help venv build demo test sanitize doubles hip test-hip test-gpu test-install downstream
.PHONY: bench lint format clean
.NOTPARALLEL:

help: ## list the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

.venv/ready-%: pyproject.toml build_tools/make_venv.py build_tools/environment.py
	$(PYTHON) -m build_tools.make_venv $(EXTRAS_$*)
	@touch $@

venv: .venv/ready-all ## install what all the targets need, at once
	@touch $(addprefix .venv/ready-,build demo test clients lint)

build: .venv/ready-build ## build the core into the source tree
	@$(CMAKE) -B build/in-place $(CONFIGURE) --log-level=WARNING
	@$(CMAKE) --build build/in-place --parallel $(JOBS)
	@$(CMAKE) --install build/in-place --prefix .

demo: .venv/ready-demo build ## train a small Llama in bf16 and FP8; ARGS go to the script
	"$(BIN)/python" examples/train_llama.py $(ARGS)

bench: .venv/ready-demo build ## time the library and each installed peer; ARGS go to the script
	"$(BIN)/python" benchmarks/run.py $(ARGS)

# LEVEL=2 adds several ranks and the client libraries; 3, the sanitizers and the builds for AMD cards.
ifeq ($(filter $(LEVEL),1 2 3),)
$(error LEVEL is "$(LEVEL)", expected 1, 2 or 3)
endif
test: .venv/ready-test $(if $(filter 1,$(LEVEL)),,.venv/ready-clients) build ## run the tests, and more of them with LEVEL=2 or 3; ARGS go to pytest
	"$(BIN)/python" -m pytest $(WORKERS) $(if $(filter 1,$(LEVEL)),-m "not level2") $(ARGS)
ifeq ($(LEVEL),3)
	$(MAKE) sanitize doubles test-hip ARGS=
endif

# Python is not built with ASan, so its runtime is preloaded, and the C++ one so that it can
# intercept exceptions. The tests run in a copy, which leaves the ordinary build in place.
sanitize: .venv/ready-test ## run the kernel, host GEMM and XLA FFI tests under ASan and UBSan
	NVTE_PLATFORM=host NVTE_SANITIZE=1 $(CMAKE) -B build/sanitize $(CONFIGURE)
	$(CMAKE) --build build/sanitize --parallel $(JOBS)
	rm -rf build/sanitize/tree && mkdir build/sanitize/tree
	tar -c --exclude='*.so' --exclude=__pycache__ transformer_engine tests pyproject.toml \
	  | tar -x -C build/sanitize/tree
	$(CMAKE) --install build/sanitize --prefix build/sanitize/tree
	cd build/sanitize/tree && ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  "$(BIN)/python" -m pytest --capture=sys -k "not triton" \
	  tests/test_kernels.py tests/test_gemm.py tests/test_jax_ffi.py $(ARGS)

doubles hip test-hip: export PATH := $(BIN):$(PATH)

doubles: .venv/ready-test ## run the ROCm adapters against doubles of the libraries; ARGS go to pytest
	PYTHON="$(BIN)/python" JOBS=$(JOBS) build_tools/with-rocm.sh tests/doubles/run.sh $(ARGS)

# All of CK takes hours, so by default this has the fewest instances that make one kind complete.
ifeq ($(NVTE_CK_KERNELS),)
hip: export override NVTE_CK_KERNELS := bf16-128-batched-mask-nobias-nodropout-atomic
hip: export NVTE_CK_MINIMAL ?= 1
endif
hip: export NVTE_PLATFORM := hip
hip: export NVTE_ROCM_ARCH := $(or $(NVTE_ROCM_ARCH),all)
hip: export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
hip: .venv/ready-build ## build a wheel for AMD cards into dist/, with or without one, and check it
	rm -rf build/hip/dist build/hip/wheel
	build_tools/with-rocm.sh python -m pip wheel --verbose --no-build-isolation --no-deps \
	  --config-settings=build-dir=build/hip/cmake --config-settings='cmake.args=-UNVTE_*' \
	  --wheel-dir build/hip/dist .
	build_tools/with-rocm.sh python -m build_tools.check_wheel build/hip/dist/*.whl build/hip/wheel
	build_tools/with-rocm.sh python -m build_tools.machine_code build/hip/wheel/*/_native.*.so
	mkdir -p dist && cp build/hip/dist/*.whl dist && ls dist/*.whl

# conftest.py would import the core of `make build`, which these tests do not need.
test-hip: .venv/ready-test hip ## test that wheel's AITER library, and the machine-code checks
	build_tools/with-rocm.sh python -m pytest --noconftest \
	  tests/test_build_aiter.py tests/test_machine_code.py $(ARGS)

test-gpu: .venv/ready-test ## one leg of the GPU matrix: ARGS="ARCH CARDS LEVEL"
	"$(BIN)/python" -m build_tools.ci.gpu $(ARGS)

test-install: .venv/ready-build ## install a wheel, an sdist and a git URL afresh, and train with each
	"$(BIN)/python" -m build_tools.ci.installs $(ARGS)

downstream: .venv/ready-test .venv/ready-clients build ## test with other versions of clients and libraries; ARGS choose them
	"$(BIN)/python" -m build_tools.ci.downstream $(ARGS)

lint: .venv/ready-lint ## check style, the direction of imports, scripts, workflows and types
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_SOURCES)
	"$(BIN)/lint-imports" --no-logo --no-cache
	build_tools/lint-scripts.sh
	"$(BIN)/mypy"

format: .venv/ready-lint ## rewrite the code in the project's style
	"$(BIN)/ruff" check --fix-only --quiet
	"$(BIN)/ruff" format
	@"$(BIN)/clang-format" -i $(CXX_SOURCES)

clean: ## remove what was built
	rm -rf build dist transformer_engine/*.so $(addprefix transformer_engine/,_aiter _build.json)

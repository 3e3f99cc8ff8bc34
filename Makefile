# Each target sets itself up inside the checkout. docs/building.md describes them all.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The GPUs that are present, such as 90. With none, no CUDA code is built.
CUDA_ARCH ?= $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
                     | tr -d . | grep -Ex '[89][0-9]|[0-9]{3}' | sort -u | paste -sd ';' -)
# With this, such as address,undefined, `make test` runs the C++ tests under those sanitizers.
SANITIZE ?=
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
BENCH_FLAGS ?=
FUZZ_SECONDS ?= 600
# The release of PyTorch for `make test-torch`, such as 2.6.
TORCH ?=

tools := $(CURDIR)/build/tools
python := PYTHONPATH="$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}" "$(tools)/python"
cmake := "$(tools)/cmake"
ctest := "$(tools)/ctest" --output-on-failure --no-tests=error -j $(JOBS) --test-dir
pytest_flags = -n $(JOBS) --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)
pytest = $(python) -m pytest $(pytest_flags)

# --keep leaves the PTX for check-kernels.
with_cuda = -DROPEKIT_CUDA=ON "-DCMAKE_CUDA_ARCHITECTURES=$(CUDA_ARCH)" -DCMAKE_CUDA_FLAGS=--keep
cuda = $(if $(CUDA_ARCH),$(with_cuda),-DROPEKIT_CUDA=OFF)
extension = -DROPEKIT_PYTHON=ON -DPython_EXECUTABLE="$$($(python) -c 'import sys; print(sys.executable)')"
cpu_tests = -DROPEKIT_CUDA=OFF -DROPEKIT_TESTS=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1
comma := ,
sanitizers = $(or $(SANITIZE),address$(comma)undefined)
sanitized = $(subst $(comma),-,$(sanitizers))

# $(call configure,TREE,OPTIONS) and $(call build,TREE,OPTIONS,TARGETS) work in build/TREE.
configure = $(cmake) -S . -B build/$(1) --log-level=NOTICE $(2) $(CMAKE_FLAGS)
build = $(call configure,$(1),$(2)) && $(cmake) --build build/$(1) -j $(JOBS) --target $(or $(strip $(3)),all)

export CMAKE_GENERATOR ?= $(if $(shell command -v ninja),Ninja,Unix Makefiles)
export CMAKE_PREFIX_PATH := $(CMAKE_PREFIX_PATH)$(if $(CMAKE_PREFIX_PATH),:)$(tools)/usr
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.SILENT:
.PHONY: run test bench lint tidy check-kernels test-long test-torch test-sanitized test-aarch64 fuzz clean build-release build-sanitized

run: set-up-build
	$(call build,release,$(cuda) -DROPEKIT_EXAMPLES=ON,qwen3)
	build/release/examples/qwen3

test: build-release $(if $(SANITIZE),test-sanitized)
	$(ctest) build/release $(if $(SANITIZE),-R 'example|device_header')
	$(pytest)

bench: set-up-bench
	$(call build,release,$(cuda) $(extension),_core)
	$(python) -m bench $(BENCH_FLAGS)

lint: set-up-lint
	git ls-files '*.[ch]' '*.[ch]pp' '*.cu' '*.cuh' | xargs clang-format --dry-run --Werror
	$(python) -m ruff check
	$(python) -m ruff format --check
	$(python) -m mypy

# The host runner brings in the CUDA kernels' bodies; the families left out repeat those of the others.
# device.cpp and context.cpp alone need CUDA's headers.
tidy: set-up-test
	$(call configure,tidy,$(extension) $(cpu_tests) -DROPEKIT_EXAMPLES=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON)
	run-clang-tidy -quiet -p build/tidy -j $(JOBS) \
	  '^$(CURDIR)/(src|tests|examples|build/tidy/per_isa)/(?!.*/host_(plain|fused|forms|decode|form_decode)\.)' \
	  >build/tidy.log 2>&1 || { grep -A3 'error:' build/tidy.log; exit 1; }
	if nvcc=$$(command -v nvcc); then clang-tidy -quiet src/cuda/device.cpp src/cuda/context.cpp -- -std=c++20 -Iinclude -Isrc \
	  -isystem "$${nvcc%/*}/../include" '-DROPEKIT_CUDA_ARCHITECTURES=""'; fi

check-kernels: set-up-build
	test -n "$(CUDA_ARCH)" || { echo "name an architecture: make check-kernels CUDA_ARCH=90"; exit 1; }
	$(call build,release,$(cuda),ropekit)
	$(PYTHON) scripts/check_kernels.py build/release

clean:
	rm -rf build build-fuzz python/ropekit/_core.*.so

# ---- Further checks ------------------------------------------------------------------------------

test-long: build-release
	ROPEKIT_TEST_CALLS=$${ROPEKIT_TEST_CALLS:-1000000} $(ctest) build/release --timeout 86400 -R engine
	ROPEKIT_TEST_EXAMPLES=$${ROPEKIT_TEST_EXAMPLES:-10000} $(pytest) --slow

test-torch: set-up-torch-$(TORCH)
	$(call build,release,$(cuda) $(extension),_core)
	PYTHONPATH="$(CURDIR)/python" build/torch-$(TORCH)/bin/python -m pytest $(pytest_flags) \
	  tests/python/test_torch_*.py $(patsubst %,tests/python/test_%.py,arrays compat_gradients norm refusals store stored_forms)

# LLVM's OpenMP tells ThreadSanitizer about its barriers, but is not itself instrumented.
test-sanitized: build-sanitized
	TSAN_OPTIONS=ignore_noninstrumented_modules=1 $(ctest) build/$(sanitized)

# Debian's g++-aarch64-linux-gnu, qemu-user and googletest provide what this needs.
test-aarch64: set-up-build
	$(cmake) -S /usr/src/googletest -B build/aarch64-gtest --toolchain "$(CURDIR)/cmake/aarch64.cmake" \
	  --log-level=NOTICE -DBUILD_GMOCK=OFF -DCMAKE_INSTALL_PREFIX="$(CURDIR)/build/aarch64-gtest/usr"
	$(cmake) --build build/aarch64-gtest -j $(JOBS) --target install
	$(call build,aarch64,--toolchain cmake/aarch64.cmake -DROPEKIT_CUDA=OFF -DROPEKIT_TESTS=ON \
	       -DGTest_DIR="$(CURDIR)/build/aarch64-gtest/usr/lib/cmake/GTest")
	$(PYTHON) scripts/check_aarch64.py build/aarch64
	$(ctest) build/aarch64

fuzz: set-up-test
	$(call build,release,$(cuda) $(extension),_core)
	PYTHONPATH=python PYTHON="$(tools)/python" tests/fuzz/run.sh $(FUZZ_SECONDS)

# ---- Steps ---------------------------------------------------------------------------------------

build-release: set-up-test
	$(call build,release,$(cuda) $(extension) -DROPEKIT_TESTS=ON -DROPEKIT_EXAMPLES=ON,\
	       $(if $(SANITIZE),_core examples cuda_tests))

build-sanitized: set-up-cpp-tests
	$(call build,$(sanitized),$(cpu_tests) -DROPEKIT_SANITIZE=$(sanitizers))

set-up-%:
	$(PYTHON) scripts/set_up.py $* "$(CUDA_ARCH)"

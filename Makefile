# make serve          fetch libtorch, build, and serve MODEL with ARGS
# make build          leave plimsoll and plimsoll-worker in target/release
# make install        install both, with libtorch, into PREFIX; install-scheduler leaves out the worker
# make dist           pack the same into an archive that runs from any folder
# make wheel          pack both into a Python wheel that depends on the pinned torch
# make card-kit       pack checks of a physical GPU into an archive for a host that has only PyTorch
# make test           test the programs, with a seeded sample of each exhaustive test
# make test-full      run test and test-cuda with every case of the exhaustive tests
# make test-cuda      test the CUDA path with no card, on the real libtorch over a driver that executes nothing
# make test-deploy    test the chart, the alerts, the dashboard, the status page and the packages
# make test-cargo     install the last commit with cargo, as the docs say, and serve with it
# make test-wheel     install the wheel and its torch with pip in a new environment, and serve with it
# make test-released  build the released commit, and run its scheduler and its worker with ours
# make soak           run the soak test at full length
# make chaos          run 1,000 streams through 50 worker faults
# make fuzz           fuzz each parser of FUZZ_TARGETS for FUZZ_SECONDS
# make benches        run the benchmarks that need no model
# make small-card     serve a 7B GPTQ model of random weights on simulated cards of 4 and 6 GiB
# make experts-card   serve random 4-bit weights in the shape of Qwen3-30B-A3B on a simulated card of 6 GiB
# make image-card     serve an image to a 13B LLaVA of random weights on a simulated card of 11.72 GiB, and under 6
# make real-models    compare Granite MoE and SmolLM3, on their real weights, with transformers
# make baseline       record additions to the protocols, which may then never be broken
# make references     record again what transformers computes

MODEL ?= $(or $(PLIMSOLL_MODEL),HuggingFaceTB/SmolLM2-135M-Instruct)
ARGS ?=
PREFIX ?= ~/.local
TARGET := $(or $(CARGO_TARGET_DIR),target)
DIST ?= $(TARGET)/dist
FUZZ_TARGETS ?= $(notdir $(wildcard fuzz/seeds/*))
FUZZ_SECONDS ?= 300
# 1 fetches libtorch's CUDA libraries and 0 does not. By default they come if there is a driver.
CUDA ?= $(shell { /sbin/ldconfig -p; ls /usr/lib/wsl/lib; } 2>/dev/null | grep -q 'libcuda\.so\.1' && echo 1)
FLAVOUR := $(if $(filter-out 0 no false off,$(CUDA)),cuda,cpu)

# Not every shell expands a ~ after an =.
home = $(if $(filter ~/%,$(firstword $(1))),$(subst ~/,$(HOME)/,$(1)),$(1))

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
TORCH_VERSION := 2.15.0
# Outside the checkout and at a fixed path, because moving libtorch rebuilds its bindings.
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/plimsoll
FETCHED := $(if $(LIBTORCH),,$(CACHE)/libtorch-$(TORCH_VERSION))
# Binaries record this path, so it must be absolute.
GIVEN := $(call home,$(LIBTORCH))
override LIBTORCH := $(if $(FETCHED),$(FETCHED)/torch,$(if $(filter /%,$(GIVEN)),,$(CURDIR)/)$(GIVEN))
export LIBTORCH
# cargo-nextest is built there if it is not installed.
export PATH := $(PATH):$(CACHE)/tools/bin

# Builds, tests and lints share one profile and one set of packages, so the bindings compile once.
CARGO_FLAGS := --release --workspace --locked

need = command -v $(1) >/dev/null || { echo "error: $(2) is needed: $(3)" >&2; exit 1; }

NEXTEST := RUSTC_WRAPPER="$(CURDIR)/scripts/rustc-for-tests" cargo nextest run $(CARGO_FLAGS)
PYTEST := "$(CACHE)/clients/bin/python" -B -m pytest

LLAMA_CPP_VERSION := 0.3.38
LLAMA_CPP := $(CACHE)/llama.cpp-$(LLAMA_CPP_VERSION)

RELEASED_COMMIT := 9e6539a
RELEASED_BUILD := $(CACHE)/released-$(RELEASED_COMMIT)

NULL_CARD := $(TARGET)/null-card/libcuda.so.1
NULL_CARD_SOURCES := worker/tests/null_card/library
NULL_CARD_OBJECTS := $(patsubst $(NULL_CARD_SOURCES)/%.cpp,$(TARGET)/null-card/%.o,$(wildcard $(NULL_CARD_SOURCES)/*.cpp))
CUDA_HEADERS := $(CACHE)/cuda-headers-$(TORCH_VERSION)

.PHONY: build serve install install-scheduler dist wheel card-kit baseline clippy references
.PHONY: test test-full test-cuda test-deploy test-cargo test-wheel test-released soak chaos fuzz benches small-card image-card
.PHONY: experts-card real-models clients nextest libtorch libtorch-cuda cuda-headers llama-cpp

build: libtorch
	cargo build $(CARGO_FLAGS) --bins

serve: build
	exec "$(TARGET)/release/plimsoll" serve --model "$(MODEL)" $(ARGS)

install: build
	scripts/install $(FLAVOUR) "$(TARGET)/release" "$(DESTDIR)$(call home,$(PREFIX))" "$(LIBTORCH)"

install-scheduler: build
	scripts/install scheduler "$(TARGET)/release" "$(DESTDIR)$(call home,$(PREFIX))"

dist: NAME = plimsoll-$(VERSION)-linux-$(shell uname -m)-$(FLAVOUR)
dist: build
	rm -rf "$(DIST)/$(NAME)"
	scripts/install $(FLAVOUR) "$(TARGET)/release" "$(DIST)/$(NAME)" "$(LIBTORCH)"
	cp -R README.md docs "$(DIST)/$(NAME)/share/doc/plimsoll"
	cd "$(DIST)" && tar --owner=0 --group=0 --remove-files -I 'gzip --fast' -cf "$(NAME).tar.gz" "$(NAME)"

wheel: build
	scripts/build_wheel.py "$(TARGET)/release" "$(DIST)" $(VERSION) $(TORCH_VERSION)

card-kit:
	scripts/card-kit "$(CACHE)/card-kit" "$(DIST)/plimsoll-card-kit.tar.xz"

# Tests run side by side, so an OpenMP thread that spins while it waits would take another's core.
test test-cuda: export OMP_WAIT_POLICY := passive

test: nextest build clients llama-cpp
	LLAMA_CPP="$(LLAMA_CPP)" $(NEXTEST)
	LLAMA_CPP="$(LLAMA_CPP)" $(PYTEST) tests/clients tests/released

# crates/testing reads FULL_TESTS.
test-full: export FULL_TESTS := 1
test-full: export NEXTEST_PROFILE := full
test-full:
	$(MAKE) test
	$(MAKE) test-cuda

test-cuda: nextest libtorch-cuda $(NULL_CARD)
	NULL_CARD_LIBRARY="$(abspath $(NULL_CARD))" $(NEXTEST) --test null_card --test nvrtc

# It has the driver's name, so a process that preloads it never opens a real driver.
$(NULL_CARD): $(NULL_CARD_OBJECTS)
	$(CXX) -shared -Wl,-Bsymbolic,-soname,$(@F) -o "$@" $^ -ldl

$(TARGET)/null-card/%.o: $(NULL_CARD_SOURCES)/%.cpp $(wildcard $(NULL_CARD_SOURCES)/*.h) | cuda-headers
	mkdir -p "$(@D)"
	$(CXX) -std=c++20 -O1 -Wall -Wextra -Werror -fPIC -c -o "$@" "$<" \
		-isystem "$(LIBTORCH)/../nvidia/cu13/include" -isystem "$(CUDA_HEADERS)/nvidia/cu13/include"

test-deploy: build clients
	$(PYTEST) tests/deploy

test-cargo: clients
	$(PYTEST) tests/deploy/slow_cargo_install.py

test-wheel: build clients
	$(PYTEST) tests/deploy/slow_pip_install.py

test-released: build clients
	scripts/build-released $(RELEASED_COMMIT) "$(RELEASED_BUILD)" "$(TARGET)"
	RELEASED_BUILD="$(RELEASED_BUILD)" $(PYTEST) tests/released/test_surface.py tests/released/slow_mixed_pairs.py

baseline:
	buf breaking proto --against proto/baseline.binpb
	buf build proto --exclude-source-info --output proto/baseline.binpb

soak: build
	SOAK_REQUESTS=10000 cargo test $(CARGO_FLAGS) --test e2e soak -- --nocapture

chaos: build
	CHAOS_FAULTS=50 cargo test $(CARGO_FLAGS) --test e2e chaos -- --nocapture

fuzz: libtorch
	RUSTC_WORKSPACE_WRAPPER="$(CURDIR)/scripts/rustc-for-fuzzing" \
		cargo build $(CARGO_FLAGS) --bin plimsoll-fuzz --features plimsoll-fuzz/libfuzzer
	scripts/fuzz "$(TARGET)/release/plimsoll-fuzz" "$(TARGET)/fuzz" $(FUZZ_SECONDS) $(FUZZ_TARGETS)

benches: build
	cargo bench --workspace --locked --bench admission --bench relay --bench kernels

small-card: build
	FULL_SIZE=1 cargo test $(CARGO_FLAGS) --test e2e small_card -- --nocapture

experts-card: build
	FULL_SIZE=1 cargo test $(CARGO_FLAGS) --test e2e experts_card -- --nocapture

image-card: build
	FULL_SIZE=1 cargo test $(CARGO_FLAGS) --test e2e image_card -- --nocapture

real-models: build
	scripts/compare_with_transformers.py --plimsoll "$(TARGET)/release/plimsoll" \
		ibm-granite/granite-3.1-1b-a400m-instruct HuggingFaceTB/SmolLM3-3B

clippy: libtorch
	cargo clippy $(CARGO_FLAGS) --all-targets --features plimsoll-fuzz/driver -- --deny warnings
	cargo clippy $(CARGO_FLAGS) --test null_card --test nvrtc -- --deny warnings

llama-cpp:
	@scripts/fetch-llama-cpp "$(LLAMA_CPP)" $(LLAMA_CPP_VERSION)

references: llama-cpp
	python3 -m venv "$(CACHE)/references"
	"$(CACHE)/references/bin/pip" install --quiet torch==$(TORCH_VERSION) transformers==5.27.1 \
		sentence-transformers==6.3.0 peft==0.22.0 torchvision==0.29.2 accelerate==1.16.0 datasets==5.2.0 requests==2.34.2 \
		loguru omegaconf psutil pulp pydantic rich scipy sentencepiece
	"$(CACHE)/references/bin/pip" install --quiet --no-deps -r tests/references/requirements.txt
	"$(CACHE)/references/bin/python" tests/references/make_tiny.py
	"$(CACHE)/references/bin/python" tests/references/make_smollm2.py
	"$(CACHE)/references/bin/python" tests/references/make_architectures.py
	"$(CACHE)/references/bin/python" tests/references/make_quantized.py
	"$(CACHE)/references/bin/python" tests/references/make_families.py
	"$(CACHE)/references/bin/python" tests/references/make_scaled.py
	PYTHONPATH="$(LLAMA_CPP):$(LLAMA_CPP)/gguf-py" "$(CACHE)/references/bin/python" tests/references/make_gguf.py
	"$(CACHE)/references/bin/python" tests/references/make_images.py
	"$(CACHE)/references/bin/python" tests/references/make_tiles.py
	"$(CACHE)/references/bin/python" tests/references/make_vision.py
	"$(CACHE)/references/bin/python" tests/references/make_smolvlm.py
	"$(CACHE)/references/bin/python" tests/references/make_real_models.py
	"$(CACHE)/references/bin/python" tests/references/make_pooling.py
	"$(CACHE)/references/bin/python" tests/references/make_lora.py

# The Python packages with which the tests drive a server.
clients:
	@[ -x "$(CACHE)/clients/bin/pip" ] || python3 -m venv "$(CACHE)/clients"
	"$(CACHE)/clients/bin/pip" install --quiet --disable-pip-version-check -r tests/requirements.txt

nextest:
	@cargo nextest --version >/dev/null 2>&1 || cargo install --locked --root "$(CACHE)/tools" cargo-nextest@^0.9

libtorch:
	@$(call need,cargo,Rust,install it from https://rustup.rs)
	@$(call need,$(firstword $(CXX)),a C++ compiler,install g++ 11 or newer)
ifneq ($(FETCHED),)
	@scripts/fetch-libtorch "$(FETCHED)" cpu
	@scripts/fetch-libtorch "$(FETCHED)" $(FLAVOUR)
endif
	@grep -qs '"$(TORCH_VERSION)"' "$(LIBTORCH)/include/torch/headeronly/version.h" || { \
		echo "error: LIBTORCH ($(LIBTORCH)) is not libtorch $(TORCH_VERSION): unset it to have that fetched" >&2; exit 1; }

# The CUDA libraries come even if there is no driver.
libtorch-cuda: libtorch
ifneq ($(FETCHED),)
	@scripts/fetch-libtorch "$(FETCHED)" cuda
endif

cuda-headers: libtorch-cuda
	@scripts/fetch-libtorch "$(CUDA_HEADERS)" headers

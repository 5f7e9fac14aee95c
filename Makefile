# `make help` lists the targets. Sources are found by folder: a new file needs no line here.

BUILD ?= build
CFLAGS ?= -O2 -g -flto=auto
WERROR ?=
PYTEST_ARGS ?=
JOBS := $(shell nproc)
# One more than the CPUs, since tests spend a good part of their time waiting.
TEST_JOBS ?= $(shell echo $$(($(JOBS) < 4 ? $(JOBS) + 1 : 4)))

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' python/pyproject.toml)
VENV := build/venv
SANITIZE := -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
SANITIZE_THREADS := -O1 -g -fsanitize=thread -Wno-tsan
C_DIALECT := -std=gnu17 -D_GNU_SOURCE -I. -pthread -DRINGWAY_VERSION='"$(VERSION)"'
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2 \
	-Wno-unused-parameter -Wno-missing-field-initializers $(WERROR)
# Guest memory is read through many types.
CODEGEN := -fno-strict-aliasing
# Only its transport sees DPDK's headers. Their -march flag is left out, to keep the build portable.
DPDK_CFLAGS = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags-only-I libdpdk)) \
	-include rte_config.h -DALLOW_EXPERIMENTAL_API
CORE_LIBS := -lgcrypt -lxxhash -lnbd -luring -laio -luuid -lblkid -lm
VHOST_LIBS := -lacl $(CORE_LIBS)
DAEMON_LIBS := -lcryptsetup -ljansson -lsystemd $(VHOST_LIBS)
DPDK_LIBS = -lrte_vhost -lrte_eal $(shell pkg-config --atleast-version=23.11 libdpdk && echo -lrte_log)

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(call sources,$(1)))
CORE := $(call objects,base nvme bdev)
OWN_TRANSPORT := $(call objects,vhost/transport/own)
DPDK_TRANSPORT := $(call objects,vhost/transport/dpdk)
VHOST := $(filter-out $(OWN_TRANSPORT) $(DPDK_TRANSPORT),$(call objects,vhost))
TARGET := $(call objects,target)
UNIT_SUPPORT := $(call objects,tests/unit/support)
UNITS := $(patsubst tests/unit/%.c,$(BUILD)/unit/%,$(wildcard tests/unit/test_*.c))
C_FOLDERS := base nvme bdev vhost target lib perf codegen tests
C_FILES = $(sort $(shell find $(C_FOLDERS) -name '*.[ch]' 2>/dev/null))
LINK = $(CC) $(CFLAGS) $(CODEGEN) $(LDFLAGS) -pthread -o $@ $^

.PHONY: all help dpdk demo soak test test-build test-programs lint format clean
.SECONDARY:

all: $(BUILD)/ringwayd $(BUILD)/ringway-perf ## Build the daemon and the load generator

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	@echo "  CC  $<"
	@$(CC) $(C_DIALECT) $(WARNINGS) $(CODEGEN) $(CPPFLAGS) $(CFLAGS) $(EXTRA) -MMD -MP -c -o $@ $<

# The compiler cannot tell that these depend on the version.
$(patsubst %.c,$(BUILD)/obj/%.o,$(shell grep -rlw --include='*.c' RINGWAY_VERSION target perf)): \
	python/pyproject.toml

$(BUILD)/obj/vhost/transport/dpdk/%.o: EXTRA = $(DPDK_CFLAGS)

dpdk: ## Build ringwayd-dpdk too, for `ringwayd --transport dpdk`
	@scripts/install-packages build dpdk
	@$(MAKE) --no-print-directory -j$(JOBS) all $(BUILD)/ringwayd-dpdk

$(BUILD)/ringwayd $(BUILD)/ringwayd-test: $(OWN_TRANSPORT)
$(BUILD)/ringwayd-dpdk $(BUILD)/ringwayd-test-dpdk: $(DPDK_TRANSPORT)
$(BUILD)/ringwayd-dpdk $(BUILD)/ringwayd-test-dpdk: DAEMON_LIBS += $(DPDK_LIBS)

$(BUILD)/ringwayd $(BUILD)/ringwayd-dpdk: $(TARGET) $(VHOST) $(CORE)
	@echo "  LD  $@"
	@$(LINK) $(DAEMON_LIBS)

$(BUILD)/ringway-perf: $(filter-out $(call objects,perf/fio),$(call objects,perf)) $(CORE)
	@echo "  LD  $@"
	@$(LINK) -ljansson $(CORE_LIBS)

# The daemon with the RPC methods of tests/daemon/, which inject faults.
$(BUILD)/ringwayd-test $(BUILD)/ringwayd-test-dpdk: $(call objects,tests/daemon tests/nvme/sim) \
		$(TARGET) $(VHOST) $(CORE)
	@echo "  LD  $@"
	@$(LINK) -Wl,--wrap=dirty_log_mark $(DAEMON_LIBS)

# For perf/nvme_cost.py.
$(BUILD)/nvme-bench: $(call objects,tests/nvme base nvme)
	@echo "  LD  $@"
	@$(LINK) $(CORE_LIBS)

$(BUILD)/libunit.a: $(UNIT_SUPPORT) $(VHOST) $(OWN_TRANSPORT) $(CORE)
	@rm -f $@
	@$(AR) qcs $@ $^

$(BUILD)/unit/%: $(BUILD)/obj/tests/unit/%.o $(BUILD)/libunit.a
	@mkdir -p $(@D)
	@echo "  LD  $@"
	@$(LINK) -lcmocka $(VHOST_LIBS)

# It replaces members of the archive, so its own objects come first.
$(BUILD)/lvol-simulator: $(call objects,tests/lvol/simulator) $(BUILD)/libunit.a
	@echo "  LD  $@"
	@$(LINK) -Wl,--wrap=mmap,--wrap=munmap $(CORE_LIBS)

$(BUILD)/raid-simulator: $(call objects,tests/raid/simulator) $(BUILD)/libunit.a
	@echo "  LD  $@"
	@$(LINK) $(CORE_LIBS)

test-programs: $(BUILD)/lvol-simulator $(BUILD)/raid-simulator
test-programs: $(BUILD)/ringwayd-test $(BUILD)/ringway-perf $(UNITS)

test-build: ## Build all that the tests run, with and without sanitizers
	@scripts/install-packages build test
	@$(MAKE) --no-print-directory -j$(JOBS) all $(BUILD)/lvol-simulator $(BUILD)/raid-simulator \
		$(BUILD)/nvme-bench \
		$(BUILD)/ring-cost $(BUILD)/signal-cost
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/asan CFLAGS='$(SANITIZE)' test-programs
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/tsan CFLAGS='$(SANITIZE_THREADS)' \
		build/tsan/ringwayd-test build/tsan/library-test

$(VENV)/.ready: python/pyproject.toml tests/requirements.txt
	@scripts/install-packages build test
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --editable 'python[bench,libvirt]' --requirement tests/requirements.txt
	@touch $@

demo: ## Boot a QEMU guest on a Ringway disk and verify I/O in it
	@scripts/install-packages build guest
	@$(MAKE) --no-print-directory -j$(JOBS) all
	@PYTHONPATH=python python3 -m ringway_vm.demo

LONG_TESTS := tests/nvme/test_guest.py tests/survival/test_migration.py

test: ## Run the C unit tests and pytest, with real guests and sanitizers
	@scripts/install-packages build guest test
	@$(MAKE) --no-print-directory test-build $(VENV)/.ready
	$(VENV)/bin/pytest --numprocesses $(TEST_JOBS) --dist loadfile $(LONG_TESTS:%=--ignore=%) $(PYTEST_ARGS)

.PHONY: test-long test-tsan
test-long: ## Run the longest tests with guests, which `make test` leaves out
	@scripts/install-packages build guest test
	@$(MAKE) --no-print-directory test-build $(VENV)/.ready
	$(VENV)/bin/pytest $(LONG_TESTS) $(PYTEST_ARGS)

test-tsan: ## Run the tests of both with ThreadSanitizer in place of AddressSanitizer
	@scripts/install-packages build guest test
	@$(MAKE) --no-print-directory test-build $(VENV)/.ready
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/tsan CFLAGS='$(SANITIZE_THREADS)' test-programs
	RINGWAY_SANITIZER=tsan $(VENV)/bin/pytest --numprocesses $(TEST_JOBS) --dist loadfile $(PYTEST_ARGS)

FUZZ_SECONDS ?= 600
FUZZ_CFLAGS ?= $(SANITIZE) -fsanitize=fuzzer-no-link
FUZZERS := $(patsubst tests/fuzz/%.c,$(BUILD)/%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZED := $(call objects,tests/fuzz/support) $(filter-out %/target/main.o,$(TARGET)) \
	$(VHOST) $(filter-out %/transport.o,$(OWN_TRANSPORT)) $(CORE)

# tests/fuzz/support/methods.c confines the RPC methods with these wrappers.
$(BUILD)/fuzz_%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(FUZZED)
	@echo "  LD  $@"
	@$(LINK) -fsanitize=fuzzer -Wl,--wrap=rpc_call,--wrap=kill \
		-Wl,--wrap=bdev_aio_create,--wrap=bdev_uring_create $(DAEMON_LIBS)

.PHONY: fuzz fuzz-build fuzz-programs test-slow test-versions test-dpdk slow-build dpdk-test-build
fuzz-programs: $(FUZZERS)

test-build: fuzz-build
fuzz-build:
	@scripts/install-packages build fuzz
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/fuzz CC=clang CFLAGS='$(FUZZ_CFLAGS)' \
		fuzz-programs

fuzz: fuzz-build ## Fuzz the parsers for FUZZ_SECONDS: all at once, or FUZZ_TARGETS
	@PYTHONPATH=tests python3 -m fuzz.run --seconds $(FUZZ_SECONDS) \
		$(if $(FUZZ_JOBS),--jobs $(FUZZ_JOBS)) $(FUZZ_TARGETS)

# The longest start first. What several of them need is made beforehand, or they would race to make it.
SLOW_TESTS := $(addprefix test-,fleet versions long migration libvirt nvmf ceph bench dpdk upgrade backup luks raid fio csi from-spdk)
test-slow: ## As root: the tests that need whole systems
	@scripts/install-packages ansible bench build ceph csi deb dpdk fleet guest install libvirt nvmf slow test
	@$(MAKE) --no-print-directory -j$(JOBS) all $(VENV)/.ready
	@$(MAKE) --no-print-directory test-build dpdk-test-build
	@$(MAKE) --no-print-directory -j$(TEST_JOBS) --output-sync=target --keep-going $(SLOW_TESTS)

DPDK_TESTS := tests/guest/test_life_cycle.py tests/scsi/test_guest.py::test_both_rings_and_changes_under_load \
	$(patsubst %,tests/vhost/test_%.py,protocol life_cycle inflight resize) tests/survival/test_dirty_log.py

# With many at once, since each test waits up to a second for the library to see its socket.
test-dpdk: ## Run the protocol and guest tests with --transport dpdk
	@scripts/install-packages build dpdk guest test
	@$(MAKE) --no-print-directory dpdk-test-build $(VENV)/.ready
	RINGWAY_TRANSPORT=dpdk $(VENV)/bin/pytest --numprocesses 7 --dist loadfile $(DPDK_TESTS) $(PYTEST_ARGS)

test-versions: ## As root: test with DPDK 24.11 and QEMU 10, in a Debian 13 root
	@WERROR='$(WERROR)' tests/slow/run $(PYTEST_ARGS)

slow-build:
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/asan CFLAGS='$(SANITIZE)' \
		build/asan/ringwayd-test

dpdk-test-build:
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/asan CFLAGS='$(SANITIZE)' \
		build/asan/ringwayd-test build/asan/ringwayd-test-dpdk

soak: ## Crash a simulated store at a million points, and kill the daemon 1,000 times under a guest
	@scripts/install-packages build guest test
	@$(MAKE) --no-print-directory -j$(JOBS) $(BUILD)/lvol-simulator $(BUILD)/raid-simulator
	$(BUILD)/lvol-simulator 1000000
	$(BUILD)/raid-simulator 50000
	@$(MAKE) --no-print-directory test-build $(VENV)/.ready
	RINGWAY_SOAK=1 $(VENV)/bin/pytest -s tests/survival/test_restarts.py tests/guest/test_hot_plug.py \
		tests/guest/test_transport.py::test_kills_under_a_guest_s_verified_load

lint: ## Check format, static analysis, types and the direction of includes
	@scripts/install-packages build dpdk test lint
	@$(MAKE) --no-print-directory $(VENV)/.ready
	@clang-format --dry-run --Werror $(C_FILES)
	scripts/check-includes
	@$(MAKE) --no-print-directory -j$(JOBS) $(patsubst %.c,build/tidy/%.ok,$(filter %.c,$(C_FILES)))
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy

build/tidy/%.ok: %.c .clang-tidy $(filter %.h,$(C_FILES))
	@mkdir -p $(@D)
	@echo "  TIDY  $<"
	@clang-tidy --quiet $< -- $(C_DIALECT) $(EXTRA) >$@.log 2>&1 || { cat $@.log; exit 1; }
	@touch $@

build/tidy/vhost/transport/dpdk/%.ok: EXTRA = $(DPDK_CFLAGS)

format: $(VENV)/.ready ## Format the C and Python sources
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format .

clean: ## Remove all that was built
	rm -rf build

# Packages, and the tests that need whole systems, keep their targets beside their files.
include $(wildcard */*.mk perf/*/*.mk tests/*/*.mk)

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

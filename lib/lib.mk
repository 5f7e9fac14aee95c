LIBRARY := $(addprefix $(BUILD)/obj/lib/,library.o disk.o channel.o) $(CORE)
CONFIG_LIBRARY := $(BUILD)/obj/lib/config.o $(filter-out %/target/main.o,$(TARGET)) $(VHOST) \
	$(OWN_TRANSPORT) $(LIBRARY)
# Shared objects need a build of their own, so that the daemon does not pay for their addressing.
PIC_MAKE = $(MAKE) --no-print-directory -j$(JOBS) BUILD=build/pic \
	CFLAGS='$(CFLAGS) -fPIC -fvisibility=hidden'
# Our threads outlive a dlclose().
LINK_SHARED = $(LINK) -shared -Wl,-z,nodelete,-soname,$(@F)

.PHONY: library
library: ## Build libringway.so and libringway-config.so
	@scripts/install-packages build
	@$(PIC_MAKE) build/pic/libringway.so build/pic/libringway-config.so
	@cp -uf build/pic/libringway.so build/pic/libringway-config.so build/

$(BUILD)/libringway.so: $(LIBRARY)
	@echo "  LD  $@"
	@$(LINK_SHARED) -Wl,-z,defs $(CORE_LIBS)

$(BUILD)/libringway-config.so: $(CONFIG_LIBRARY)
	@echo "  LD  $@"
	@$(LINK_SHARED) -Wl,-z,defs $(DAEMON_LIBS)

# For the tests, with sanitizers.
$(BUILD)/obj/lib/examples/%.o build/tidy/lib/examples/%.ok: EXTRA = -Ilib
$(BUILD)/ringway-copy: $(BUILD)/obj/lib/examples/copy.o $(LIBRARY)
	@echo "  LD  $@"
	@$(LINK) $(CORE_LIBS)

$(BUILD)/library-test: $(call objects,tests/library) $(CONFIG_LIBRARY)
	@echo "  LD  $@"
	@$(LINK) -lcmocka $(DAEMON_LIBS)

test-programs: $(BUILD)/ringway-copy $(BUILD)/library-test

$(BUILD)/dump-tables: $(call objects,codegen) $(filter-out %/target/main.o,$(TARGET)) $(VHOST) \
		$(OWN_TRANSPORT) $(CORE)
	@echo "  LD  $@"
	@$(LINK) -Wl,--wrap=rpc_parse_table $(DAEMON_LIBS)

test-programs: $(BUILD)/dump-tables

# From the tests' objects, since --wrap does not reach into link-time optimization.
.PHONY: methods
methods: $(VENV)/.ready ## Generate the Python wrappers and the reference of the RPC methods
	@$(MAKE) --no-print-directory -j$(JOBS) BUILD=build/asan CFLAGS='$(SANITIZE)' build/asan/dump-tables
	$(VENV)/bin/python -m codegen build/asan/dump-tables

BENCH_ARGS ?=

.PHONY: bench
bench: ## Measure Ringway and its peers, and write a report in build/bench/
	@scripts/install-packages build test bench
	@$(MAKE) --no-print-directory -j$(JOBS) all $(VENV)/.ready
	@$(MAKE) --no-print-directory fio-engine || echo "The case 'engines' will not run."
	$(VENV)/bin/ringway bench --programs $(BUILD) --output build/bench/$$(date +%Y%m%d-%H%M%S) \
		$(BENCH_ARGS)

.PHONY: bench-packages
test test-tsan: bench-packages
bench-packages:
	@scripts/install-packages bench

.PHONY: test-bench
test-bench: ## Test `ringway bench` on emulated NVMe drives and the kernel's target
	@scripts/install-packages build guest test bench
	@$(MAKE) --no-print-directory -j$(JOBS) all $(VENV)/.ready
	$(VENV)/bin/pytest tests/bench/slow $(PYTEST_ARGS)

# What each way of signalling an eventfd costs.
$(BUILD)/signal-cost: $(BUILD)/obj/tests/bench/signal_cost.o $(call objects,base)
	@echo "  LD  $@"
	@$(LINK) $(CORE_LIBS)

# For perf/ring_cost.py.
$(BUILD)/ring-cost: $(BUILD)/obj/tests/bench/ring_cost.o $(VHOST) $(OWN_TRANSPORT) $(CORE)
	@echo "  LD  $@"
	@$(LINK) $(VHOST_LIBS)

BENCH_ARGS ?=

.PHONY: bench
bench: ## Measure Ringway and its peers, and write a report in build/bench/
	@scripts/install-packages build test bench
	@$(MAKE) --no-print-directory -j$(JOBS) all $(VENV)/.ready
	$(VENV)/bin/ringway bench --programs $(BUILD) --output build/bench/$$(date +%Y%m%d-%H%M%S) \
		$(BENCH_ARGS)

.PHONY: bench-packages
test: bench-packages
bench-packages:
	@scripts/install-packages bench

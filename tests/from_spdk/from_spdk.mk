.PHONY: test-from-spdk

test-from-spdk: ## Move a host from SPDK under a real guest, as the manual says
	@scripts/install-packages build guest test
	@$(MAKE) --no-print-directory -j$(JOBS) all slow-build $(VENV)/.ready
	$(VENV)/bin/pytest tests/from_spdk/slow $(PYTEST_ARGS)

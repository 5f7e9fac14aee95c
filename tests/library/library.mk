.PHONY: test-fio

test-fio: ## Test the shared libraries, and the fio engine in the distribution's fio
	@scripts/install-packages build test
	@$(MAKE) --no-print-directory -j$(JOBS) all slow-build $(VENV)/.ready
	@$(MAKE) --no-print-directory fio-engine
	@$(MAKE) --no-print-directory library
	$(VENV)/bin/pytest tests/library/slow $(PYTEST_ARGS)

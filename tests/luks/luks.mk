.PHONY: test-luks

test-luks: ## Boot a guest from an encrypted volume, kill its daemon, and read it with dm-crypt
	@scripts/install-packages build guest test
	@$(MAKE) --no-print-directory slow-build $(VENV)/.ready
	$(VENV)/bin/pytest tests/luks/slow $(PYTEST_ARGS)

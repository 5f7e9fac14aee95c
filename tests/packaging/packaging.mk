.PHONY: packaging-build

test: packaging-build
packaging-build: test-build
	@scripts/install-packages install
	@$(MAKE) --no-print-directory -j$(JOBS) install-build

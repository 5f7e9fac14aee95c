.PHONY: packaging-build

test test-tsan: packaging-build
packaging-build: test-build
	@scripts/install-packages install
	@$(MAKE) --no-print-directory -j$(JOBS) install-build

.PHONY: libvirt-packages test-libvirt
test test-tsan: libvirt-packages

libvirt-packages:
	@scripts/install-packages libvirt

test-libvirt: ## As root: define, boot and change domains under a real libvirtd
	@scripts/install-packages build guest test libvirt
	@$(MAKE) --no-print-directory slow-build $(VENV)/.ready
	$(VENV)/bin/pytest tests/libvirt $(PYTEST_ARGS)

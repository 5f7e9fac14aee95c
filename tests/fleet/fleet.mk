.PHONY: test-fleet released-deb

test-fleet: ## As root: deploy the .deb with Ansible to two guests, and upgrade it
	@[ "$$(id -u)" = 0 ] || { echo 'test-fleet needs root, to build a Debian root' >&2; exit 1; }
	@scripts/install-packages build install deb dpdk guest test slow ansible fleet
	@$(MAKE) --no-print-directory -j$(JOBS) deb released-deb collection $(VENV)/.ready
	$(VENV)/bin/pytest --timeout=3600 tests/fleet $(PYTEST_ARGS)

# Without the history, its test says that it is skipped.
released-deb:
	@if [ ! -e build/released-package/built ] && git cat-file -e $(RELEASED); then \
		mkdir -p build/released-package && git archive $(RELEASED) | tar -x -C build/released-package && \
		env -u MAKEFLAGS DEB_BUILD_OPTIONS=noopt make -C build/released-package deb DEB_VERSION=0.1.0 && \
		touch build/released-package/built; fi

# `make install` and `make deb`. docs/install.md says what goes where.

PREFIX ?= /usr/local
# The system's, since the command runs on the system's libraries.
PYTHON ?= /usr/bin/python3
PYTHONDIR ?= $(PREFIX)/lib/ringway/python

# With the last commit's time, so that apt takes a later build for an upgrade.
DEB_VERSION ?= $(VERSION)$(shell TZ=UTC git log -1 --format=+%cd --date=format-local:%Y%m%d.%H%M%S \
	2>/dev/null)

STAGE := $(BUILD)/stage
# DPDK=1 adds ringwayd-dpdk, to the installation or as a package of its own.
DPDK ?=
PYTHON_FILES := $(shell find python/pyproject.toml python/ringway python/ringway_vm -type f ! -name '*.pyc')
STAGED_PYTHON := PYTHONPATH=$(STAGE)/python $(PYTHON) -B
COMPLETIONS := $(addprefix $(STAGE)/completion.,bash zsh fish)
MANUALS := $(addprefix $(STAGE)/,ringway.1 ringway-perf.1 ringwayd.8)
DEB_SOURCES := Makefile README.md CHANGELOG.md docs base nvme bdev vhost target perf packaging $(PYTHON_FILES)

# $(call install_filled,MODE,TEMPLATE,PATH UNDER PREFIX)
install_filled = sed -e 's|@PREFIX@|$(PREFIX)|g' -e 's|@PYTHON@|$(PYTHON)|' \
	-e 's|@PYTHONDIR@|$(PYTHONDIR)|' packaging/$(2) | install -Dm$(1) /dev/stdin '$(DESTDIR)$(PREFIX)/$(3)'

.PHONY: install install-build install-files deb

install: ## Install under PREFIX (/usr/local), and under DESTDIR if that is set
	@scripts/install-packages build install $(if $(DPDK),dpdk)
	@$(MAKE) --no-print-directory -j$(JOBS) install-files

DAEMONS = $(BUILD)/ringwayd $(if $(DPDK),$(BUILD)/ringwayd-dpdk)
install-build: all $(DAEMONS) $(MANUALS) $(COMPLETIONS)

install-files: install-build
	install -Dm755 -t '$(DESTDIR)$(PREFIX)/sbin' $(DAEMONS)
	install -Dm755 -t '$(DESTDIR)$(PREFIX)/bin' $(BUILD)/ringway-perf
	@# Verbs are found by their files, so none of an older release may stay.
	rm -rf '$(DESTDIR)$(PYTHONDIR)'/ringway '$(DESTDIR)$(PYTHONDIR)'/ringway_vm \
		'$(DESTDIR)$(PYTHONDIR)'/ringway-*.dist-info
	install -d '$(DESTDIR)$(PYTHONDIR)'
	umask 022 && cp -r --no-preserve=mode $(STAGE)/python/* '$(DESTDIR)$(PYTHONDIR)'
	$(call install_filled,755,launcher,bin/ringway)
	$(call install_filled,755,system/bind-drives,libexec/ringway/bind-drives)
	$(call install_filled,644,system/ringway.service,lib/systemd/system/ringway.service)
	$(call install_filled,644,system/ringway-drives.service,lib/systemd/system/ringway-drives.service)
	$(call install_filled,644,system/ringway-apply.service,lib/systemd/system/ringway-apply.service)
	$(call install_filled,644,system/ringway-exporter.service,lib/systemd/system/ringway-exporter.service)
	$(call install_filled,644,system/ringway-snapshots.service,lib/systemd/system/ringway-snapshots.service)
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/lib/systemd/system' packaging/system/ringway-snapshots.timer
	install -Dm644 packaging/system/sysusers.conf '$(DESTDIR)$(PREFIX)/lib/sysusers.d/ringway.conf'
	install -Dm644 packaging/system/udev.rules '$(DESTDIR)$(PREFIX)/lib/udev/rules.d/60-ringway.rules'
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/man/man1' $(filter %.1,$(MANUALS))
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/man/man8' $(filter %.8,$(MANUALS))
	install -Dm644 $(STAGE)/completion.bash '$(DESTDIR)$(PREFIX)/share/bash-completion/completions/ringway'
	install -Dm644 $(STAGE)/completion.zsh '$(DESTDIR)$(PREFIX)/share/zsh/site-functions/_ringway'
	install -Dm644 $(STAGE)/completion.fish '$(DESTDIR)$(PREFIX)/share/fish/vendor_completions.d/ringway.fish'
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/doc/ringway' README.md CHANGELOG.md
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/doc/ringway/docs' docs/*.md
	install -Dm644 -t '$(DESTDIR)$(PREFIX)/share/doc/ringway/docs/images' docs/images/*

# From a copy, since setuptools leaves its work beside the sources.
$(STAGE)/python.ok: $(PYTHON_FILES) $(dir $(PYTHON_FILES))
	@echo "  WHEEL  $(STAGE)/wheel"
	@rm -rf $(STAGE)/source $(STAGE)/wheel $(STAGE)/python
	@mkdir -p $(STAGE)/source
	@cp --parents $(PYTHON_FILES) $(STAGE)/source
	@cd $(STAGE) && $(PYTHON) -m build --wheel --no-isolation --outdir wheel source/python \
		>wheel.log 2>&1 || { cat wheel.log; exit 1; }
	@$(PYTHON) -m zipfile --extract $(STAGE)/wheel/*.whl $(STAGE)/python
	@touch $@

$(STAGE)/completion.%: $(STAGE)/python.ok
	_RINGWAY_COMPLETE=$*_source $(STAGED_PYTHON) -m ringway >$@.new && mv $@.new $@

$(STAGE)/ringway.1: packaging/man/from_click.py $(STAGE)/python.ok
	$(STAGED_PYTHON) $< $(VERSION) >$@.new && mv $@.new $@

$(STAGE)/ringwayd.8: $(BUILD)/ringwayd packaging/man/ringwayd.h2m
$(STAGE)/ringway-perf.1: $(BUILD)/ringway-perf packaging/man/ringway-perf.h2m
$(STAGE)/ringwayd.8 $(STAGE)/ringway-perf.1:
	@mkdir -p $(@D)
	help2man --no-info --section=$(subst .,,$(suffix $@)) --source='Ringway $(VERSION)' \
		--include=$(filter %.h2m,$^) --output=$@ $(filter-out %.h2m,$^)

deb: ## Build the Debian package, as build/deb/ringway_VERSION_ARCH.deb
	@scripts/install-packages build install deb $(if $(DPDK),dpdk)
	@rm -rf build/deb
	@mkdir -p build/deb/ringway
	@tar -c --exclude=__pycache__ $(DEB_SOURCES) | tar -x -C build/deb/ringway
	@mv build/deb/ringway/packaging/debian build/deb/ringway
	@sed -i -e 's/@VERSION@/$(DEB_VERSION)/' -e "s/@DATE@/$$(git log -1 --format=%cD 2>/dev/null || date -R)/" \
		build/deb/ringway/debian/changelog
	cd build/deb/ringway && env -u MAKEFLAGS -u MAKELEVEL -u CFLAGS -u PREFIX -u BUILD -u DPDK \
		dpkg-buildpackage --build=binary --no-sign --no-pre-clean $(if $(DPDK),-Ppkg.ringway.dpdk)
	@ls build/deb/ringway_*.deb

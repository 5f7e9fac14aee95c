# promtool checks the exporter. Debian 12 has it in the package of the Prometheus server, which
# would start listening on this machine if it were installed. So the package is only unpacked.
test-build: build/promtool

# The system's package lists may be absent or old. Lists of our own need no root.
OWN_LISTS = -o Dir::State::Lists="$$PWD/lists" -o Dir::Cache="$$PWD"
download-promtool = { apt-get -qq $(1) download promtool || apt-get -qq $(1) download prometheus; }

build/promtool:
	@rm -rf $@.d && mkdir -p $@.d/lists/partial
	@if command -v promtool >/dev/null; then ln -sf "$$(command -v promtool)" $@; \
	elif command -v apt-get >/dev/null; then echo "  GET $@" && cd $@.d && \
		{ $(call download-promtool) 2>/dev/null || \
			{ apt-get -qq $(OWN_LISTS) update && $(call download-promtool,$(OWN_LISTS)); }; } && \
		dpkg-deb --fsys-tarfile *.deb | tar -x ./usr/bin/promtool && mv usr/bin/promtool ..; \
	fi
	@rm -r $@.d

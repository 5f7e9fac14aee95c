FIO_HEADERS := build/fio
FIO_CFLAGS := -isystem $(FIO_HEADERS) -include $(FIO_HEADERS)/config-host.h -Ilib

.PHONY: fio-engine fio-headers
fio-engine: fio-headers ## Build ringway-fio.so, an engine for the fio that is installed
	@$(PIC_MAKE) build/pic/ringway-fio.so
	@cp -uf build/pic/ringway-fio.so build/

fio-headers:
	@scripts/install-packages build fio
	@perf/fio/get-headers $(FIO_HEADERS)

$(BUILD)/obj/perf/fio/%.o build/tidy/perf/fio/%.ok: EXTRA = $(FIO_CFLAGS)
$(call objects,perf/fio): $(FIO_HEADERS)/.origin
$(patsubst %.c,build/tidy/%.ok,$(call sources,perf/fio)): | fio-headers

$(BUILD)/ringway-fio.so: $(call objects,perf/fio) $(CONFIG_LIBRARY)
	@echo "  LD  $@"
	@$(LINK_SHARED) $(DAEMON_LIBS)

# The CSI driver. docs/kubernetes.md says how to install it.

# Debian 12's Go is too old, so a machine that has none gets conda-forge's.
GO ?= $(or $(shell command -v go),$(CURDIR)/build/go/bin/go)
GO_IN_CSI = CGO_ENABLED=0 $(GO) -C csi

$(CURDIR)/build/go/bin/go:
	micromamba create --yes --quiet --prefix build/go --channel conda-forge 'go-nocgo>=1.25'

.PHONY: csi install-csi test-csi lint-csi

csi: | $(GO) ## Build the CSI driver, as build/ringway-csi
	$(GO_IN_CSI) build -buildvcs=false -ldflags '-X main.version=$(VERSION)' -o ../build/ringway-csi .

install-csi: csi ## Install the CSI driver and its service, under PREFIX
	@scripts/install-packages csi
	install -Dm755 -t '$(DESTDIR)$(PREFIX)/sbin' build/ringway-csi
	sed 's|@PREFIX@|$(PREFIX)|' csi/ringway-csi.service | \
		install -Dm644 /dev/stdin '$(DESTDIR)$(PREFIX)/lib/systemd/system/ringway-csi.service'

test-csi: csi ## As root: run csi-sanity, and the CSI driver's volumes in a guest
	@[ "$$(id -u)" = 0 ] || { echo 'test-csi needs root, to mount' >&2; exit 1; }
	@scripts/install-packages build csi guest test
	@$(MAKE) --no-print-directory slow-build $(VENV)/.ready
	$(GO_IN_CSI) build -buildvcs=false -o ../build/csi/ ./testclient tool
	$(VENV)/bin/pytest tests/csi/slow $(PYTEST_ARGS)

lint: lint-csi
lint-csi: | $(GO)
	@! "$$($(GO) env GOROOT)/bin/gofmt" -l csi | grep .
	$(GO_IN_CSI) vet ./...

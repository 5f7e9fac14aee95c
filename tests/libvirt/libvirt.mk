.PHONY: libvirt-packages
test: libvirt-packages

libvirt-packages:
	@scripts/install-packages libvirt

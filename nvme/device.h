/* A controller's PCI function: all that the driver needs from the bus. Off the reactors. */
#pragma once

#include "base/error.h"

#define PCI_ADDRESS_BYTES 20

struct nvme_device;

struct nvme_device_ops {
    /* A device that has gone reads as NVME_ABSENT. */
    uint32_t (*read)(struct nvme_device *device, unsigned offset);
    void (*write)(struct nvme_device *device, unsigned offset, uint32_t value);
    /* Lets the device reach memory, or cuts it off. Returns whether that is surely so. */
    bool (*allow_dma)(struct nvme_device *device, bool allowed);
    /* Resets the whole function, if it can be. For when the controller does not react. */
    void (*reset)(struct nvme_device *device);
    /* Whether the kernel is waiting to have the device back, as for hot unplug. */
    bool (*is_recalled)(struct nvme_device *device);
    void (*close)(struct nvme_device *device);
};

struct nvme_device {
    const struct nvme_device_ops *ops;
    char address[PCI_ADDRESS_BYTES]; /* "0000:01:00.0" */
    char *registers;                 /* mapped, for the doorbells */
    size_t register_bytes;
    int numa_node; /* negative when unknown */
};

/* Takes "0000:01:00.0", "01:00.0" or "0000.01.00.0", and gives the first form. */
int pci_address_parse(const char *text, char address[PCI_ADDRESS_BYTES], struct error *error);

/*
 * Opens a drive that is bound to vfio-pci. While any is open, the IOMMU is the mapper of
 * base/dma.h. This and `close` need the control lock.
 */
int nvme_vfio_open(const char *address, struct nvme_device **opened, struct error *error);

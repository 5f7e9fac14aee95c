/*
 * A controller's PCI function: all that the driver needs from the bus. All of this runs off the
 * reactors.
 */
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
    uint16_t vendor_id, device_id;
};

/* Takes "0000:01:00.0", "01:00.0" or "0000.01.00.0", and gives the first form. */
int pci_address_parse(const char *text, char address[PCI_ADDRESS_BYTES], struct error *error);

/* Where a drive can be opened. */
struct nvme_slot {
    char address[PCI_ADDRESS_BYTES];
    uint64_t binding; /* changes whenever another drive may have come there */
};

/* These and a device's `close` need the control lock. */
struct nvme_bus {
    /* Resets the function. While any is open, the IOMMU is the mapper of base/dma.h. */
    int (*open)(const char *address, struct nvme_device **opened, struct error *error);
    /* Returns how many there are. The array is to be freed. */
    unsigned (*list)(struct nvme_slot **slots);
};

/* The drives that are bound to vfio-pci, unless a test has put its own here. */
extern struct nvme_bus nvme_bus;

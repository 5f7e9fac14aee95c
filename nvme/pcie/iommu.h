/*
 * The process's one VFIO container. All drives share it, so memory is pinned once and has the same
 * address for each. It is for nvme/ only, with the control lock.
 */
#pragma once

#include "base/error.h"

struct iommu_group;

/* Returns the device's descriptor, or a negative errno. */
int iommu_open_device(const char *address, struct iommu_group **joined, struct error *error);
void iommu_close_device(struct iommu_group *group, int fd);

/*
 * Returns the last part of where a link in the device's sysfs folder points, or "" when there is no
 * link.
 */
const char *pci_link_name(const char *address, const char *link, char *name, size_t size);

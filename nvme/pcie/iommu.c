#include "nvme/pcie/iommu.h"

#include <fcntl.h>
#include <limits.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/dma.h"

/* For a kernel that does not say: the narrowest IOMMU in common use. */
#define ASSUMED_ADDRESS_BITS 39

struct iommu_group {
    char name[16];
    int fd;
    unsigned devices;
    LIST_ENTRY(iommu_group) link;
};

static LIST_HEAD(, iommu_group) groups;
static int container = -1;

const char *pci_link_name(const char *address, const char *link, char *name, size_t size)
{
    char path[128], target[PATH_MAX];

    snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/%s", address, link);
    ssize_t length = readlink(path, target, sizeof(target) - 1);
    target[MAX(length, 0)] = '\0';
    snprintf(name, size, "%s", basename(target));
    return name;
}

static int unmap(uint64_t address, size_t bytes)
{
    struct vfio_iommu_type1_dma_unmap request = {
        .argsz = sizeof(request), .iova = address, .size = bytes};

    return ioctl(container, VFIO_IOMMU_UNMAP_DMA, &request) < 0 ? last_errno() : 0;
}

/* In steps, since the kernel lets nobody else map or unmap during one. */
static int map(void *memory, uint64_t address, size_t bytes)
{
    for (uint64_t done = 0; done < bytes;) {
        struct vfio_iommu_type1_dma_map request = {
            .argsz = sizeof(request),
            .flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
            .vaddr = (uintptr_t)memory + done,
            .iova = address + done,
            .size = MIN(bytes - done, GIB - (address + done) % GIB),
        };

        if (ioctl(container, VFIO_IOMMU_MAP_DMA, &request) < 0) {
            int rc = last_errno();

            if (done)
                unmap(address, done);
            return rc;
        }
        done += request.size;
    }
    return 0;
}

/* Each group can narrow the addresses that are usable. */
static void announce_mapper(void)
{
    struct dma_mapper mapper = {map, unmap, 1, {{0, BIT(ASSUMED_ADDRESS_BITS) - 1}}};
    union {
        struct vfio_iommu_type1_info info;
        char bytes[4096];
    } reply = {.bytes = {0}};
    struct vfio_iommu_type1_info_cap_iova_range capability;

    reply.info.argsz = sizeof(reply);
    bool listed = ioctl(container, VFIO_IOMMU_GET_INFO, &reply) == 0 &&
                  (reply.info.flags & VFIO_IOMMU_INFO_CAPS);
    /* Capabilities are not aligned before Linux 6.6. */
    for (uint32_t at = listed ? reply.info.cap_offset : 0; at; at = capability.header.next) {
        memcpy(&capability, reply.bytes + at, sizeof(capability));
        if (capability.header.id != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)
            continue;
        _Static_assert(sizeof(struct dma_range) == sizeof(struct vfio_iova_range), "copied");
        mapper.range_count = MIN(capability.nr_iovas, DMA_RANGES_MAX);
        memcpy(mapper.ranges, reply.bytes + at + sizeof(capability),
               mapper.range_count * sizeof(*mapper.ranges));
    }
    dma_set_mapper(&mapper);
}

static int join_container(struct iommu_group *group, const char *address, struct error *error)
{
    struct vfio_group_status status = {.argsz = sizeof(status)};
    bool first = container < 0;
    char path[32];

    snprintf(path, sizeof(path), "/dev/vfio/%s", group->name);
    group->fd = open(path, O_RDWR | O_CLOEXEC);
    if (group->fd < 0 && errno == EBUSY)
        return fail(error, -EBUSY, "drive %s is in use by another process, which has %s open",
                    address, path);
    if (group->fd < 0)
        return fail(error, last_errno(), "cannot open %s, for drive %s, as user %d", path, address,
                    (int)geteuid());
    if (ioctl(group->fd, VFIO_GROUP_GET_STATUS, &status) < 0 ||
        !(status.flags & VFIO_GROUP_FLAGS_VIABLE))
        return fail(error, -EBUSY,
                    "drive %s shares IOMMU group %s with a device that a kernel driver has; "
                    "`ringway nvme list` names it",
                    address, group->name);
    if (first && (container = open("/dev/vfio/vfio", O_RDWR | O_CLOEXEC)) < 0)
        return fail(error, last_errno(), "cannot open /dev/vfio/vfio");
    if (ioctl(group->fd, VFIO_GROUP_SET_CONTAINER, &container) < 0 ||
        (first && ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU) < 0))
        return fail(error, last_errno(),
                    "the IOMMU does not take drive %s; it needs interrupt remapping, and the "
                    "kernel's log may say more",
                    address);
    announce_mapper();
    return 0;
}

void iommu_close_device(struct iommu_group *group, int fd)
{
    close_fd(&fd);
    if (--group->devices)
        return;
    LIST_REMOVE(group, link);
    /* The container loses its mappings with its last group. */
    if (LIST_EMPTY(&groups))
        dma_set_mapper(NULL);
    close_fd(&group->fd);
    if (LIST_EMPTY(&groups))
        close_fd(&container);
    free(group);
}

int iommu_open_device(const char *address, struct iommu_group **joined, struct error *error)
{
    struct iommu_group *group;
    char name[sizeof(group->name)];
    int rc = 0;

    if (!*pci_link_name(address, "iommu_group", name, sizeof(name)))
        return fail(error, -ENODEV,
                    "drive %s is behind no IOMMU; `ringway nvme bind` says what to do", address);
    group = LIST_FIRST(&groups);
    while (group && strcmp(group->name, name) != 0)
        group = LIST_NEXT(group, link);
    if (!group) {
        group = must_alloc(sizeof(*group));
        memcpy(group->name, name, sizeof(name));
        LIST_INSERT_HEAD(&groups, group, link);
        rc = join_container(group, address, error);
    }
    group->devices++;
    if (rc == 0 && (rc = ioctl(group->fd, VFIO_GROUP_GET_DEVICE_FD, address)) < 0)
        rc = fail(error, last_errno(), "VFIO does not hand out drive %s", address);
    if (rc < 0)
        iommu_close_device(group, -1);
    else
        *joined = group;
    return rc;
}

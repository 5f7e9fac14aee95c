/*
 * A PCI function through vfio-pci. Only doorbells go through the mapping. Other registers go
 * through the descriptor, which gives an error where a mapping would give a signal.
 */
#include <glob.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "nvme/core/spec.h"
#include "nvme/pcie/device.h"
#include "nvme/pcie/iommu.h"

#define NVME_CLASS "0x010802"

struct vfio_device {
    struct nvme_device device;
    struct iommu_group *group;
    int fd, recall_fd;
    uint64_t registers_offset, config_offset;
};

static struct vfio_device *vfio_of(struct nvme_device *device)
{
    return container_of(device, struct vfio_device, device);
}

int pci_address_parse(const char *text, char address[PCI_ADDRESS_BYTES], struct error *error)
{
    static const char form[] = "^([0-9a-f]{1,8}[:.])?([0-9a-f]{1,2})[:.]([01]?[0-9a-f])\\.([0-7])$";
    regmatch_t parts[5];
    unsigned numbers[ARRAY_SIZE(parts)] = {0};
    regex_t pattern;

    ASSERT(regcomp(&pattern, form, REG_EXTENDED | REG_ICASE) == 0);
    bool matches = regexec(&pattern, text, ARRAY_SIZE(parts), parts, 0) == 0;
    regfree(&pattern);
    if (!matches)
        return fail(error, -EINVAL, "'%.60s' is not a PCI address such as 0000:01:00.0", text);
    for (unsigned i = 1; i < ARRAY_SIZE(parts); i++)
        if (parts[i].rm_so >= 0)
            numbers[i] = strtoul(text + parts[i].rm_so, NULL, 16);
    snprintf(address, PCI_ADDRESS_BYTES, "%04x:%02x:%02x.%x", numbers[1], (uint8_t)numbers[2],
             (uint8_t)numbers[3], numbers[4] & 7);
    return 0;
}

static uint32_t vfio_read(struct nvme_device *device, unsigned offset)
{
    struct vfio_device *vfio = vfio_of(device);
    uint32_t value;

    return pread(vfio->fd, &value, 4, vfio->registers_offset + offset) == 4 ? value : NVME_ABSENT;
}

static void vfio_write(struct nvme_device *device, unsigned offset, uint32_t value)
{
    struct vfio_device *vfio = vfio_of(device);

    /* A failure shows in the status that the caller goes on to wait for. */
    (void)!pwrite(vfio->fd, &value, 4, vfio->registers_offset + offset);
}

static bool vfio_allow_dma(struct nvme_device *device, bool allowed)
{
    struct vfio_device *vfio = vfio_of(device);
    uint64_t place = vfio->config_offset + PCI_COMMAND;
    uint16_t master = allowed ? PCI_COMMAND_MASTER : 0;
    uint16_t command = PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE | master, old;

    if (pread(vfio->fd, &old, 2, place) != 2)
        return false;
    command |= old & (PCI_COMMAND_PARITY | PCI_COMMAND_SERR);
    /* The read's answer comes behind every write that the device has already sent. */
    if (pwrite(vfio->fd, &command, 2, place) != 2 || pread(vfio->fd, &command, 2, place) != 2)
        return false;
    /* Reserved bits read as ones only when the device is off the bus. */
    return command >> 11 == 0x1f ? !allowed : (command & PCI_COMMAND_MASTER) == master;
}

static void vfio_reset(struct nvme_device *device)
{
    ioctl(vfio_of(device)->fd, VFIO_DEVICE_RESET);
}

static bool vfio_is_recalled(struct nvme_device *device)
{
    eventfd_t count;

    return eventfd_read(vfio_of(device)->recall_fd, &count) == 0;
}

static void vfio_close(struct nvme_device *device)
{
    struct vfio_device *vfio = vfio_of(device);

    pages_free(device->registers, device->register_bytes);
    iommu_close_device(vfio->group, vfio->fd);
    close_fd(&vfio->recall_fd);
    free(vfio);
}

static const struct nvme_device_ops vfio_ops = {vfio_read,  vfio_write,       vfio_allow_dma,
                                                vfio_reset, vfio_is_recalled, vfio_close};

static int read_attribute(const char *address, const char *name, char *line, size_t size)
{
    char path[128];

    snprintf(path, sizeof(path), "/sys/bus/pci/devices/%s/%s", address, name);
    return read_line(path, line, size);
}

/* -1 when it cannot be read. */
static long read_number(const char *address, const char *name)
{
    char text[32];

    return read_attribute(address, name, text, sizeof(text)) == 0 ? strtol(text, NULL, 0) : -1;
}

static int check_binding(const char *address, struct error *error)
{
    char text[64];

    if (read_attribute(address, "class", text, sizeof(text)) < 0)
        return fail(error, -ENODEV, "there is no PCI device %s; `ringway nvme list` shows drives",
                    address);
    if (strcmp(text, NVME_CLASS) != 0)
        return fail(error, -ENODEV, "PCI device %s is not an NVMe drive: its class is %s", address,
                    text);
    if (strcmp(pci_link_name(address, "driver", text, sizeof(text)), "vfio-pci") != 0)
        return fail(error, -ENODEV,
                    "drive %s is bound to %s, not to vfio-pci; run `ringway nvme bind %s`", address,
                    *text ? text : "no driver", address);
    return 0;
}

static int map_registers(struct vfio_device *vfio, struct error *error)
{
    struct vfio_region_info bar = {.argsz = sizeof(bar), .index = VFIO_PCI_BAR0_REGION_INDEX};
    struct vfio_region_info config = {.argsz = sizeof(bar), .index = VFIO_PCI_CONFIG_REGION_INDEX};
    void *registers = MAP_FAILED;

    if (ioctl(vfio->fd, VFIO_DEVICE_GET_REGION_INFO, &bar) == 0 &&
        ioctl(vfio->fd, VFIO_DEVICE_GET_REGION_INFO, &config) == 0)
        registers = mmap(NULL, bar.size, PROT_READ | PROT_WRITE, MAP_SHARED, vfio->fd, bar.offset);
    if (registers == MAP_FAILED)
        return fail(error, last_errno(), "cannot map the registers of drive %s",
                    vfio->device.address);
    vfio->device.registers = registers;
    vfio->device.register_bytes = bar.size;
    vfio->registers_offset = bar.offset;
    vfio->config_offset = config.offset;
    return 0;
}

/* Whoever unbinds or unplugs the drive waits until we have let go of it. */
static int listen_for_recall(struct vfio_device *vfio, struct error *error)
{
    struct vfio_irq_set *set = must_alloc(sizeof(*set) + sizeof(int));
    int rc = 0;

    vfio->recall_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    *set = (struct vfio_irq_set){.argsz = sizeof(*set) + sizeof(int),
                                 .flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
                                 .index = VFIO_PCI_REQ_IRQ_INDEX,
                                 .count = 1};
    memcpy(set->data, &vfio->recall_fd, sizeof(int));
    if (vfio->recall_fd < 0 || ioctl(vfio->fd, VFIO_DEVICE_SET_IRQS, set) < 0)
        rc = fail(error, last_errno(), "cannot watch drive %s for removal", vfio->device.address);
    free(set);
    return rc;
}

static int vfio_open(const char *address, struct nvme_device **opened, struct error *error)
{
    struct iommu_group *group;
    int rc, fd;

    if ((rc = check_binding(address, error)) < 0)
        return rc;
    if ((fd = iommu_open_device(address, &group, error)) < 0)
        return fd;

    struct vfio_device *vfio = must_alloc(sizeof(*vfio));
    *vfio = (struct vfio_device){{&vfio_ops}, group, fd, -1};
    snprintf(vfio->device.address, sizeof(vfio->device.address), "%s", address);
    vfio->device.numa_node = read_number(address, "numa_node");
    vfio->device.vendor_id = read_number(address, "vendor");
    vfio->device.device_id = read_number(address, "device");
    if ((rc = map_registers(vfio, error)) < 0 || (rc = listen_for_recall(vfio, error)) < 0)
        vfio_close(&vfio->device);
    else
        *opened = &vfio->device;
    return rc;
}

static unsigned vfio_list(struct nvme_slot **slots)
{
    unsigned count = 0;
    struct error ignored;
    struct stat link;
    glob_t bound;

    *slots = NULL;
    if (glob("/sys/bus/pci/drivers/vfio-pci/*:*", 0, NULL, &bound) != 0)
        return 0;
    *slots = must_alloc(bound.gl_pathc * sizeof(**slots));
    for (char **path = bound.gl_pathv; *path; path++) {
        struct nvme_slot *slot = *slots + count;

        snprintf(slot->address, sizeof(slot->address), "%s", basename(*path));
        if (lstat(*path, &link) < 0 || check_binding(slot->address, &ignored) < 0)
            continue;
        /* Each binding makes a new link, and sysfs does not reuse their numbers. */
        slot->binding = link.st_ino;
        count++;
    }
    globfree(&bound);
    return count;
}

struct nvme_bus nvme_bus = {vfio_open, vfio_list};

#include "bdev/backends/nvme/generic.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/nvme_ioctl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "base/control.h"
#include "base/fd_deps.h"
#include "bdev/backends/file/fabrics.h"
#include "nvme/core/status.h"

#define BLOCK_NAME_BYTES 40
#define KERNEL_PAGES_MAX 256 /* in one request from user space */

static int identify(void *context, enum nvme_identify_kind kind, uint32_t nsid, void *page)
{
    const struct generic_device *device = context;
    struct nvme_passthru_cmd command = {NVME_IDENTIFY, .nsid = nsid, .addr = (uintptr_t)page,
                                        .data_len = NVME_PAGE, .cdw10 = kind};
    int status = ioctl(device->fd, NVME_IOCTL_ADMIN_CMD, &command);

    return status < 0 ? last_errno() : status;
}

int generic_identify(struct generic_device *device, struct nvme_geometry *geometry,
                     struct error *error)
{
    struct nvme_identifier source = {identify, device, device->path};

    CONTROL_UNLOCKED("its drive");
    int nsid = ioctl(device->fd, NVME_IOCTL_ID), rc = 0;

    if (nsid < 0 && errno == EWOULDBLOCK)
        return fail(error, -EBUSY, "no path to '%s' is up; `nvme list-subsys` shows them",
                    device->path);
    if (nsid < 0)
        return fail(error, last_errno(), "'%s' names no namespace", device->path);
    if (!device->identity.max_transfer_bytes)
        rc = nvme_identify_controller(&source, &device->identity, error);
    return rc ?: nvme_identify_namespace(&source, &device->identity, nsid, geometry, error);
}

int generic_flush(const struct generic_device *device, struct error *error)
{
    CONTROL_UNLOCKED("its drive's last flush");
    struct nvme_passthru_cmd command = {NVME_FLUSH, .nsid = device->geometry.nsid};
    int status = ioctl(device->fd, NVME_IOCTL_IO_CMD, &command);

    return nvme_check(status < 0 ? last_errno() : status, device->path, "Flush", error);
}

enum generic_reach generic_reach(const struct generic_device *device)
{
    char line[32];

    if (pread(device->presence_fd, line, sizeof(line), 0) < 0 && errno == ENODEV)
        return GENERIC_REMOVED;
    return ioctl(device->fd, NVME_IOCTL_ID) < 0 && errno == EWOULDBLOCK ? GENERIC_NO_PATH
                                                                        : GENERIC_PRESENT;
}

/*
 * Finds a namespace's other device. The two have one parent and the same last number. The first may
 * differ, as in ng1n1 and nvme0n1: one can count controllers, and the other subsystems.
 */
static bool find_twin(const char *folder, const char *own_name, const char *prefix,
                      char name[BLOCK_NAME_BYTES])
{
    const char *ending = strrchr(own_name, 'n');
    char pattern[PATH_MAX];
    bool found = false;
    glob_t twins;

    snprintf(pattern, sizeof(pattern), "%s/device/%s[0-9]*%.20s", folder, prefix, ending);
    if (glob(pattern, 0, NULL, &twins) != 0)
        return false;
    for (size_t i = 0; i < twins.gl_pathc && !found; i++) {
        snprintf(name, BLOCK_NAME_BYTES, "%s", basename(twins.gl_pathv[i]));
        found = !strchr(name, 'c'); /* nvme0c1n1 is one path of many */
    }
    globfree(&twins);
    return found;
}

static int find_block_name(const char *path, char name[BLOCK_NAME_BYTES], struct error *error)
{
    char link[64], target[PATH_MAX] = "";
    struct stat status;

    /* Looked at first, because merely opening a device can have effects. */
    if (stat(path, &status) < 0)
        return fail(error, last_errno(), "cannot open '%s'", path);
    snprintf(link, sizeof(link), "/sys/dev/char/%u:%u", major(status.st_rdev),
             minor(status.st_rdev));
    if (!S_ISCHR(status.st_mode) || readlink(link, target, sizeof(target) - 1) < 0 ||
        !strstr(target, "/nvme") || strncmp(basename(target), "ng", 2) != 0)
        return fail(error, -EINVAL,
                    "'%s' is not the generic device of an NVMe namespace, such as /dev/ng0n1",
                    path);
    if (!find_twin(link, basename(target), "nvme", name))
        return fail(error, -ENODEV, "'%s' has no block device", path);
    return 0;
}

static long attribute(const char *block_name, const char *name, long otherwise)
{
    char path[128], line[32];

    snprintf(path, sizeof(path), "/sys/block/%s/%s", block_name, name);
    return read_line(path, line, sizeof(line)) == 0 ? strtol(line, NULL, 10) : otherwise;
}

/* The kernel does not split a passthrough command: it refuses one that is beyond its limits. */
static void read_limits(struct generic_device *device, const char *block_name)
{
    long pages = MIN(attribute(block_name, "queue/max_segments", 33), KERNEL_PAGES_MAX);
    uint64_t bytes = attribute(block_name, "queue/max_hw_sectors_kb", 128) * KIB;

    /* One page less, for a buffer that starts in the middle of one. */
    bytes = MIN(bytes, (uint64_t)MAX(pages - 1, 1) * NVME_PAGE);
    device->max_transfer_bytes =
        MAX(MIN(bytes, device->identity.max_transfer_bytes), BIT(device->geometry.block_shift));
    /* The kernel knows drives that claim Write Zeroes and get it wrong. */
    if (attribute(block_name, "queue/write_zeroes_max_bytes", 0) == 0)
        device->identity.max_zeroes_bytes = 0;
    device->has_poll_queues = attribute(block_name, "queue/io_poll", 0) == 1;
    device->numa_node = attribute(block_name, "device/numa_node", -1);
}

/* Without CAP_SYS_ADMIN, Identify does not tell the command set. */
static bool is_zoned(const char *folder)
{
    char path[128], model[32];

    snprintf(path, sizeof(path), "%s/queue/zoned", folder);
    return read_line(path, model, sizeof(model)) == 0 && strcmp(model, "none") != 0;
}

static int claim(struct generic_device *device, bool read_only, struct error *error)
{
    char block_name[BLOCK_NAME_BYTES], block_path[BLOCK_NAME_BYTES + 8];
    char folder[BLOCK_NAME_BYTES + 16], presence[BLOCK_NAME_BYTES + 24];
    const char *path = device->path;
    int rc = find_block_name(path, block_name, error);

    if (rc < 0)
        return rc;
    snprintf(folder, sizeof(folder), "/sys/block/%s", block_name);
    if ((rc = fabrics_check_live(folder, path, error)) < 0)
        return rc;
    device->is_remote = fabrics_state_of(folder) != FABRICS_NONE;
    snprintf(presence, sizeof(presence), "%s/size", folder);
    if ((device->presence_fd = open(presence, O_RDONLY | O_CLOEXEC)) < 0)
        return fail(error, last_errno(), "cannot open '%s'", presence);
    if ((device->fd = open(path, (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC)) < 0)
        return fail(error, last_errno(), "cannot open '%s' as user %d", path, (int)geteuid());
    if (flock(device->fd, LOCK_EX | LOCK_NB) < 0)
        return fail(error, -EBUSY,
                    "'%s' is locked by another bdev or another program; lslocks shows which", path);
    backing_mark(device->fd);
    if ((rc = generic_identify(device, &device->geometry, error)) == -EACCES)
        return fail(error, rc, "this kernel allows commands on '%s' only with CAP_SYS_ADMIN", path);
    if (rc < 0)
        return rc;
    if (device->geometry.refusal[0] || !device->geometry.blocks)
        return fail(error, -ENOTSUP, "'%s' cannot be served: %s", path,
                    device->geometry.blocks ? device->geometry.refusal : "it is not active");
    if (is_zoned(folder))
        return fail(error, -ENOTSUP, "'%s' cannot be served: it is zoned", path);
    if (attribute(block_name, "hidden", 0))
        return fail(error, -ENOTSUP, "'%s' cannot be served: the kernel has no block device for it",
                    path);
    read_limits(device, block_name);
    snprintf(block_path, sizeof(block_path), "/dev/%s", block_name);
    rc = backing_open(&device->block, block_path, NULL,
                      read_only ? BACKING_READ_ONLY : BACKING_EXCLUSIVE, error);
    /* Commands hold only the generic device open, and a successor may open only the other. */
    if (rc == 0) {
        fd_dep_add(device->path, FD_DEP_AWAITED, device->fd);
        fd_dep_add(device->path, FD_DEP_KEPT, device->block.fd);
    }
    return rc;
}

/* Like the block device of a drive, /dev/ng0n1 can have another name after a boot. */
static int find_generic(const char *identity, char path[DEVICE_PATH_BYTES], struct error *error)
{
    static const char block_prefix[] = "/dev/nvme";
    char block_path[DEVICE_PATH_BYTES], folder[DEVICE_PATH_BYTES + 16], name[BLOCK_NAME_BYTES];
    int rc = identity_find(identity, block_path, error);

    if (rc < 0)
        return rc;
    snprintf(folder, sizeof(folder), "/sys/block/%s", basename(block_path));
    if (strncmp(block_path, block_prefix, strlen(block_prefix)) != 0 ||
        !find_twin(folder, basename(block_path), "ng", name))
        return fail(error, -ENODEV, "'%s' is not an NVMe namespace", block_path);
    snprintf(path, DEVICE_PATH_BYTES, "/dev/%s", name);
    return 0;
}

static bool has_identity(const char *path, const char *identity)
{
    char block_name[BLOCK_NAME_BYTES], folder[BLOCK_NAME_BYTES + 16];
    struct error ignored;

    if (find_block_name(path, block_name, &ignored) < 0)
        return false;
    snprintf(folder, sizeof(folder), "/sys/block/%s", block_name);
    return identity_matches(folder, identity);
}

int generic_open(struct generic_device *device, const char *path, const char *identity,
                 bool read_only, struct error *error)
{
    char found[DEVICE_PATH_BYTES];

    CONTROL_UNLOCKED("its drive to open");
    if (identity && !has_identity(path, identity)) {
        if (find_generic(identity, found, error) < 0)
            return fail(error, error->code, "'%s' is gone, or is now another drive: %s", path,
                        error->text);
        path = found;
    }
    *device = (struct generic_device){
        .path = must_strdup(path), .fd = -1, .presence_fd = -1, .block.fd = -1};
    int rc = claim(device, read_only, error);

    if (rc == 0 && identity && !backing_has_identity(&device->block, identity))
        rc = fail(error, -ENODEV, "'%s' has changed while it was being opened", path);
    if (rc < 0)
        generic_close(device);
    return rc;
}

void generic_close(struct generic_device *device)
{
    CONTROL_UNLOCKED("its drive to close");
    fd_dep_remove(device->path, FD_DEP_KEPT, device->block.fd);
    fd_dep_remove(device->path, FD_DEP_AWAITED, device->fd);
    backing_close(&device->block);
    close_fd(&device->fd);
    close_fd(&device->presence_fd);
    free(device->path);
    device->path = NULL;
}

#include "target/nbd/kernel.h"

#include <fcntl.h>
#include <linux/nbd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"

#define PATH_BYTES 32
#define PATH_PREFIX "/dev/nbd"
#define START_NS (10 * NS_PER_S)
#define START_POLL_NS NS_PER_MS

struct device {
    char path[PATH_BYTES];
    int fd;
    bool has_thread;
    pthread_t thread;
    struct event stopped;
};

static bool is_connected(const char *path)
{
    char pid_path[2 * PATH_BYTES];

    snprintf(pid_path, sizeof(pid_path), "/sys/block/%s/pid", basename(path));
    return access(pid_path, F_OK) == 0;
}

static int choose_path(const char *wanted, char path[PATH_BYTES], struct error *error)
{
    if (wanted) {
        size_t prefix = strlen(PATH_PREFIX), length = strlen(wanted);

        if (strncmp(wanted, PATH_PREFIX, prefix) != 0 || length == prefix || length >= PATH_BYTES ||
            wanted[prefix + strspn(wanted + prefix, "0123456789")])
            return fail(error, -ENODEV, "'%.100s' is not of the form /dev/nbd0", wanted);
        memcpy(path, wanted, length + 1);
        if (is_connected(path))
            return fail(error, -EBUSY, "'%s' is in use; choose another, or name none", path);
        return control_claim("device", path, error);
    }
    for (unsigned number = 0;; number++) {
        snprintf(path, PATH_BYTES, PATH_PREFIX "%u", number);
        if (access(path, F_OK) < 0)
            return fail(error, -ENODEV, "no NBD device is free; `modprobe nbd` makes some");
        if (!is_connected(path) && !control_is_claimed("device", path))
            return control_claim("device", path, error);
    }
}

/* The kernel keeps the device up for as long as a thread stays in this call. */
static void *device_main(void *argument)
{
    struct device *device = argument;

    ioctl(device->fd, NBD_DO_IT);
    event_signal(&device->stopped);
    return NULL;
}

static void on_ended(struct nbd_export *export)
{
    CONTROL_UNLOCKED("the kernel's NBD client");
    struct device *device = export->options.owner;

    if (device->has_thread) {
        pthread_join(device->thread, NULL);
        ioctl(device->fd, NBD_CLEAR_SOCK);
    }
    close_fd(&device->fd);
    free(device);
}

static int configure(struct device *device, struct nbd_export *export, int socket,
                     struct error *error)
{
    const struct bdev *bdev = export->options.bdev;
    int fd = device->fd = open(device->path, O_RDWR | O_CLOEXEC);

    if (fd < 0)
        return fail(error, errno == ENOENT ? -ENODEV : last_errno(), "cannot open '%s'",
                    device->path);
    if (ioctl(fd, NBD_SET_SOCK, (unsigned long)socket) < 0)
        return fail(error, last_errno(), "cannot take '%s'%s", device->path,
                    errno == EPERM ? ", which needs CAP_SYS_ADMIN; give `nbd-client -unix` the "
                                     "socket of an nbd_export_create instead"
                                   : "");

    int rc = ioctl(fd, NBD_SET_BLKSIZE, (unsigned long)bdev->block_size) < 0 ||
                     ioctl(fd, NBD_SET_SIZE_BLOCKS, bdev->size / bdev->block_size) < 0 ||
                     ioctl(fd, NBD_SET_FLAGS, (unsigned long)nbd_export_features(export)) < 0
                 ? last_errno()
                 : -pthread_create(&device->thread, NULL, device_main, device);
    if (rc < 0) {
        ioctl(fd, NBD_CLEAR_SOCK);
        return fail(error, rc, "cannot set '%s' up with blocks of %u bytes", device->path,
                    bdev->block_size);
    }
    device->has_thread = true;
    return 0;
}

static bool has_size(const struct device *device)
{
    char path[2 * PATH_BYTES], sectors[32];

    snprintf(path, sizeof(path), "/sys/block/%s/size", basename(device->path));
    return read_line(path, sectors, sizeof(sectors)) >= 0 && strcmp(sectors, "0") != 0;
}

static int bring_up(struct device *device, struct nbd_export *export, int socket,
                    struct error *error)
{
    CONTROL_UNLOCKED("the kernel's NBD client");
    uint64_t deadline = clock_ns() + START_NS;
    int rc = configure(device, export, socket, error);

    while (rc == 0 && !(is_connected(device->path) && has_size(device)))
        if (event_wait_for(&device->stopped, START_POLL_NS) || clock_ns() > deadline)
            rc = fail(error, -EIO, "the kernel has not started '%s'", device->path);
    return rc;
}

int nbd_device_start(struct bdev *bdev, const char *path, struct nbd_export **created,
                     struct error *error)
{
    struct device *device = must_alloc(sizeof(*device));
    char user[2 * PATH_BYTES];
    const struct nbd_export_options options = {.bdev = bdev,
                                               .user = user,
                                               .writable = !bdev->read_only,
                                               .owner = device,
                                               .ended = on_ended};
    int ends[2] = {-1, -1};
    int rc = choose_path(path, device->path, error);

    device->fd = -1;
    snprintf(user, sizeof(user), "NBD device '%s'", device->path);
    if (rc < 0 || (rc = nbd_export_create(&options, created, error)) < 0) {
        free(device);
        return rc;
    }
    rc = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0
             ? last_errno()
             : nbd_export_attach(*created, ends[0], true);
    rc = rc < 0 ? fail(error, rc, "cannot connect '%s'", device->path)
                : bring_up(device, *created, ends[1], error);
    close_fd(&ends[1]);
    if (rc < 0)
        nbd_export_delete(*created);
    return rc;
}

static void disconnect(const struct device *device)
{
    CONTROL_UNLOCKED("the kernel's NBD client");

    fsync(device->fd);
    ioctl(device->fd, NBD_DISCONNECT);
}

void nbd_device_stop(struct nbd_export *export)
{
    disconnect(export->options.owner);
    nbd_export_delete(export);
}

const char *nbd_device_path(const struct nbd_export *export)
{
    const struct device *device = export->options.owner;

    return export->options.ended == on_ended ? device->path : NULL;
}

#include "bdev/backends/file/backing.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/fs.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "base/numa.h"
#include "bdev/backends/file/fabrics.h"
#include "bdev/backends/file/stable.h"
#include "bdev/backends/file/sysfs.h"

__thread uint64_t backing_lock_timeout_ns = 300 * NS_PER_MS;

static int check_reachable(const char *path, struct error *error)
{
    char folder[DEVICE_FOLDER_BYTES];
    struct stat status;

    if (stat(path, &status) < 0 || !S_ISBLK(status.st_mode))
        return 0;
    return fabrics_check_live(device_folder(status.st_rdev, folder), path, error);
}

static int open_file(struct backing *backing, bool read_only, struct error *error)
{
    const char *path = backing->path;
    struct stat status;

    /* Looked at first, because merely opening a FIFO or a tape has effects. */
    if (stat(path, &status) < 0)
        return fail(error, last_errno(), "cannot open '%s'", path);
    backing->is_device = S_ISBLK(status.st_mode);
    if (!backing->is_device && !S_ISREG(status.st_mode))
        return fail(error, -EINVAL, "'%s' is neither a regular file nor a block device", path);

    /* On a block device, O_EXCL is refused while the kernel or another process has claimed it. */
    int flags = O_CLOEXEC | (read_only ? O_RDONLY : O_RDWR) | (backing->is_device ? O_EXCL : 0);
    backing->fd = open(path, flags | O_DIRECT);
    backing->direct = backing->fd >= 0;
    if (backing->fd < 0 && errno == EINVAL)
        backing->fd = open(path, flags);
    if (backing->fd < 0 && errno == EBUSY)
        return fail_for(
            error, -EBUSY, "locked", "file", path,
            "'%s' or a partition of it is mounted, or is held by swap, LVM, RAID, another "
            "bdev or another program; release it first",
            path);
    if (backing->fd < 0)
        return fail(error, last_errno(), "cannot open '%s' for %s as user %d", path,
                    read_only ? "reading" : "writing", (int)geteuid());

    int device_read_only = 0;
    if (backing->is_device && !read_only && ioctl(backing->fd, BLKROGET, &device_read_only) == 0 &&
        device_read_only)
        return fail(error, -EROFS, "'%s' is write-protected; set readonly", path);
    return 0;
}

static int lock_file(const struct backing *backing, enum backing_access access, struct error *error)
{
    int rc = backing_lock(backing->fd, access);

    if (rc == -EBUSY)
        return fail_for(error, rc, "locked", "file", backing->path,
                        "'%s' is locked by another bdev or another program; lslocks shows which",
                        backing->path);
    return rc < 0 ? fail(error, rc, "cannot lock '%s'", backing->path) : 0;
}

int backing_reopen(const struct backing *backing, int flags)
{
    char path[32];

    snprintf(path, sizeof(path), "/proc/self/fd/%d", backing->fd);
    int fd = open(path, flags | O_CLOEXEC);
    return fd < 0 ? last_errno() : fd;
}

/* Two daemons cannot both claim a device. The claim has shown that it is not mounted. */
static int give_up_claim(struct backing *backing, struct error *error)
{
    int fd = backing_reopen(backing, O_RDWR | O_DIRECT);

    if (fd < 0)
        return fail(error, fd, "cannot open '%s'", backing->path);
    close(backing->fd);
    backing->fd = fd;
    return 0;
}

static int open_and_lock(struct backing *backing, enum backing_access access, struct error *error)
{
    int rc = open_file(backing, access == BACKING_READ_ONLY, error);

    if (rc == 0 && access == BACKING_SHARED && !backing->direct)
        rc = fail(error, -EINVAL, "'%s' cannot be shared: its file system has no direct I/O",
                  backing->path);
    if (rc == 0 && access == BACKING_SHARED && backing->is_device)
        rc = give_up_claim(backing, error);
    if (rc == 0)
        rc = lock_file(backing, access, error);
    if (rc < 0)
        close_fd(&backing->fd);
    return rc;
}

/* The daemon blocks these signals, and takes them only once it has started. */
static bool is_told_to_stop(void)
{
    sigset_t pending;

    sigpending(&pending);
    return sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT) ||
           sigismember(&pending, SIGHUP);
}

static int open_with_retries(struct backing *backing, enum backing_access access,
                             struct error *error)
{
    uint64_t start = clock_ns(), waited;
    bool logged = false;
    int rc;

    while ((rc = open_and_lock(backing, access, error)) == -EBUSY &&
           (waited = clock_ns() - start) < backing_lock_timeout_ns && !is_told_to_stop()) {
        if (!logged && waited > NS_PER_S) {
            log_info("waiting up to %lu s: %s", (uint64_t)(backing_lock_timeout_ns / NS_PER_S),
                     error->text);
            logged = true;
        }
        usleep(2000);
    }
    return rc;
}

static bool is_mounted_loop_of(const char *attribute, const struct stat *file, char *device,
                               size_t size)
{
    const char *name = attribute + strlen("/sys/block/");
    char path[PATH_MAX];
    struct stat other;

    if (read_line(attribute, path, sizeof(path)) < 0 || stat(path, &other) < 0 ||
        other.st_dev != file->st_dev || other.st_ino != file->st_ino)
        return false;
    snprintf(device, size, "/dev/%.*s", (int)strcspn(name, "/"), name);

    /* One that we may not open could be mounted, too. */
    int fd = open(device, O_RDONLY | O_EXCL | O_CLOEXEC);
    bool mounted = fd < 0;
    close_fd(&fd);
    return mounted;
}

/* A loop device takes no lock on its file. */
static int refuse_loop_mount(const struct backing *backing, const struct stat *file,
                             struct error *error)
{
    char device[64];
    glob_t loops;
    int rc = 0;

    if (glob("/sys/block/loop*/loop/backing_file", 0, NULL, &loops) != 0)
        return 0;
    for (size_t i = 0; i < loops.gl_pathc && rc == 0; i++)
        if (is_mounted_loop_of(loops.gl_pathv[i], file, device, sizeof(device)))
            rc = fail(error, -EBUSY, "'%s' is mounted or in use through %s; release it first",
                      backing->path, device);
    globfree(&loops);
    return rc;
}

/*
 * What is reported may be only a preference: OpenZFS gives its record size, and takes any whole
 * pages. So no more than a page is believed. The worker finds out if more is needed.
 */
static uint32_t file_sector_bytes(int fd, const char *disk_folder)
{
#ifdef STATX_DIOALIGN
    struct statx status;

    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 &&
        (status.stx_mask & STATX_DIOALIGN) && status.stx_dio_offset_align)
        return MIN(MAX(status.stx_dio_offset_align, status.stx_dio_mem_align),
                   (uint32_t)getpagesize());
#endif
    /* Before Linux 6.1, ask the disk under the file system. */
    return disk_number(disk_folder, "queue/logical_block_size");
}

static int inspect(struct backing *backing, struct error *error)
{
    char folder[DEVICE_FOLDER_BYTES];
    struct stat file;

    if (fstat(backing->fd, &file) < 0 ||
        (backing->is_device &&
         (ioctl(backing->fd, BLKSSZGET, &backing->sector_bytes) < 0 ||
          ioctl(backing->fd, BLKPBSZGET, &backing->physical_sector_bytes) < 0)))
        return fail(error, last_errno(), "cannot inspect '%s'", backing->path);
    backing->device = backing->is_device ? file.st_rdev : file.st_dev;
    backing->inode = file.st_ino;
    device_folder(backing->device, folder);
    if (backing->is_device) {
        identity_of_folder(folder, backing->identity);
        backing->on_fabric = is_on_fabric(folder);
    } else if (backing->direct) {
        backing->sector_bytes = file_sector_bytes(backing->fd, folder);
    }
    /* A read that changed the access time could wait for the journal. Only the owner may ask. */
    if (!backing->is_device)
        fcntl(backing->fd, F_SETFL, fcntl(backing->fd, F_GETFL) | O_NOATIME);
    backing->needs_stable_pages = backing->direct && needs_stable_pages(backing->fd);
    backing->numa_nodes = numa_nodes_of_device(folder);
    backing->sector_bytes = MAX(backing->sector_bytes, 512);
    if (!backing->direct)
        log_warning("the file system of '%s' has no direct I/O: the page cache is used",
                    backing->path);
    return refuse_loop_mount(backing, &file, error);
}

static bool is_device_with(const struct stat *status, const char *identity)
{
    char folder[DEVICE_FOLDER_BYTES];

    return S_ISBLK(status->st_mode) &&
           identity_matches(device_folder(status->st_rdev, folder), identity);
}

static bool has_identity(const char *path, const char *identity)
{
    struct stat status;

    return stat(path, &status) == 0 && is_device_with(&status, identity);
}

bool backing_has_identity(const struct backing *backing, const char *identity)
{
    struct stat status;

    return fstat(backing->fd, &status) == 0 && is_device_with(&status, identity);
}

/* The next daemon may have another working folder. Links are kept: they are the stable names. */
static char *whole_path(const char *path)
{
    char folder[PATH_MAX], *whole;

    if (path[0] == '/' || !path[0] || !getcwd(folder, sizeof(folder)) ||
        asprintf(&whole, "%s/%s", folder, path) < 0)
        return must_strdup(path);
    return whole;
}

int backing_open(struct backing *backing, const char *path, const char *identity,
                 enum backing_access access, struct error *error)
{
    char found[DEVICE_PATH_BYTES];
    int rc;

    CONTROL_UNLOCKED("its file to open");
    *backing = (struct backing){.fd = -1};
    if (identity && !has_identity(path, identity)) {
        if ((rc = identity_find(identity, found, error)) < 0)
            return fail_for(error, rc, "device_absent", "file", path,
                            "'%s' is gone, or is now another drive: %s", path, error->text);
        log_info("the drive that was '%s' is now '%s'", path, found);
        path = found;
    }
    if ((rc = check_reachable(path, error)) < 0)
        return rc;
    backing->path = whole_path(path);
    if ((rc = open_with_retries(backing, access, error)) == 0)
        rc = inspect(backing, error);
    if (rc == 0 && identity && !backing_has_identity(backing, identity))
        rc = fail(error, -ENODEV, "'%s' has changed while it was being opened", path);
    if (rc < 0)
        backing_close(backing);
    return rc;
}

void backing_close(struct backing *backing)
{
    CONTROL_UNLOCKED("its file to close");
    close_fd(&backing->fd);
    free(backing->path);
    backing->path = NULL;
}

int backing_size(const struct backing *backing, uint64_t *bytes, struct error *error)
{
    CONTROL_UNLOCKED("its file");
    off_t end = lseek(backing->fd, 0, SEEK_END);

    if (end < 0)
        return fail(error, last_errno(), "cannot read the size of '%s'", backing->path);
    *bytes = end;
    return 0;
}

#include "bdev/backends/file/stable.h"

#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <linux/btrfs.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <uuid/uuid.h>

#include "bdev/backends/file/sysfs.h"

#define ZFS_MAGIC 0x2fc12fc1

static bool device_needs_them(const char *folder)
{
    char attribute[PATH_MAX], path[PATH_MAX];

    if (disk_number(folder, "queue/stable_writes"))
        return true;
    /* A loop device with direct I/O hands the pages on, and does not pass its file's need up. */
    if (!disk_number(folder, "loop/dio"))
        return false;
    if (read_line(disk_attribute(folder, "loop/backing_file", attribute), path, sizeof(path)) < 0)
        return true;

    int fd = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    bool needed = fd < 0 || needs_stable_pages(fd);
    close_fd(&fd);
    return needed;
}

/* Only a file with the attribute C has no checksums. Mirrors and parity must still agree. */
static bool btrfs_needs_them(int fd)
{
    struct btrfs_ioctl_fs_info_args info = {0};
    char uuid[UUID_STR_LEN], pattern[80];
    glob_t devices;
    int flags = 0;

    if (ioctl(fd, FS_IOC_GETFLAGS, &flags) < 0 || !(flags & FS_NOCOW_FL) ||
        ioctl(fd, BTRFS_IOC_FS_INFO, &info) < 0)
        return true;
    uuid_unparse_lower(info.fsid, uuid);
    snprintf(pattern, sizeof(pattern), "/sys/fs/btrfs/%s/devices/*", uuid);
    if (glob(pattern, 0, NULL, &devices) != 0)
        return true;

    bool needed = devices.gl_pathc > 1 || device_needs_them(devices.gl_pathv[0]);
    globfree(&devices);
    return needed;
}

bool needs_stable_pages(int fd)
{
    char folder[DEVICE_FOLDER_BYTES];
    struct statfs file_system;
    struct stat file;

    if (fstat(fd, &file) < 0 || fstatfs(fd, &file_system) < 0)
        return true;
    if (S_ISBLK(file.st_mode))
        return device_needs_them(device_folder(file.st_rdev, folder));
    if ((uint32_t)file_system.f_type == BTRFS_SUPER_MAGIC)
        return btrfs_needs_them(fd);
    return file_system.f_type == ZFS_MAGIC || device_needs_them(device_folder(file.st_dev, folder));
}

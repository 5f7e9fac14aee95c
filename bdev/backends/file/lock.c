#include "bdev/backends/file/lock.h"

#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/crc32c.h"
#include "base/host_id.h"

/* Sharers each write-lock one byte from here on, which keeps out all others but sharers. */
#define OWNER_BYTES_START BIT(62)
/*
 * Readers share their locks, but an old read can land in a guest's memory as an old write can on
 * the disk. So from here on each daemon has a slot, in which each of its processes marks one byte.
 */
#define READER_BYTES_START (OWNER_BYTES_START + BIT(61))
#define READER_SLOT_BYTES BIT(24)

static uint32_t owner;
static uint64_t reader_slot = READER_BYTES_START, reader_mark = READER_BYTES_START + 1;

void backing_lock_set_owner(const char *rpc_socket)
{
    char host[HOST_NAME_MAX + 1] = "";

    gethostname(host, sizeof(host) - 1);
    owner = crc32c(crc32c(0, host, strlen(host)), rpc_socket, strlen(rpc_socket));

    const char *boot = boot_id();
    uint32_t chance = getpid();
    (void)!getrandom(&chance, sizeof(chance), GRND_NONBLOCK);
    reader_slot = READER_BYTES_START + crc32c(owner, boot, strlen(boot)) * READER_SLOT_BYTES;
    reader_mark = reader_slot + 1 + chance % (READER_SLOT_BYTES - 2);
}

static int lock_range(int fd, short type, uint64_t start, uint64_t length)
{
    return fcntl(fd, F_OFD_SETLK, &(struct flock){type, SEEK_SET, start, length});
}

/* Another program's lock on the whole file is no mark. */
static bool has_mark(int fd, uint64_t start, uint64_t end)
{
    struct flock found = {F_WRLCK, SEEK_SET, start, end - start};

    return fcntl(fd, F_OFD_GETLK, &found) == 0 && found.l_type != F_UNLCK && found.l_len == 1;
}

static int lock_for_reading(int fd)
{
    if (has_mark(fd, reader_slot, reader_mark) ||
        has_mark(fd, reader_mark + 1, reader_slot + READER_SLOT_BYTES)) {
        errno = EAGAIN;
        return -1;
    }
    return lock_range(fd, F_RDLCK, 0, READER_BYTES_START)
               ?: lock_range(fd, F_RDLCK, reader_mark, 1);
}

/* In an exclusive lock this changes only one byte's type, which the next holder's will not have. */
void backing_mark(int fd)
{
    lock_range(fd, F_RDLCK, reader_mark, 1);
}

bool backing_is_marked(int fd)
{
    return has_mark(fd, reader_mark, reader_mark + 1);
}

/* There, flock() would run into another sharer's byte, and the ranges keep its users out anyway. */
static bool flock_is_a_range(int fd)
{
    static const uint32_t kinds[] = {0x6969 /* NFS */, 0xff534d42 /* CIFS */,
                                     0xfe534d42 /* SMB 2 */};
    struct statfs file_system;
    bool found = false;

    if (fstatfs(fd, &file_system) == 0)
        for (size_t i = 0; i < ARRAY_SIZE(kinds); i++)
            found |= (uint32_t)file_system.f_type == kinds[i];
    return found;
}

/* Elsewhere the two kinds of lock do not see each other. QEMU uses ranges, and most tools flock().
 */
int backing_lock(int fd, enum backing_access access)
{
    int rc = access == BACKING_SHARED && flock_is_a_range(fd)
                 ? 0
                 : flock(fd, (access == BACKING_EXCLUSIVE ? LOCK_EX : LOCK_SH) | LOCK_NB);

    if (rc == 0 && access == BACKING_SHARED)
        rc = lock_range(fd, F_RDLCK, 0, OWNER_BYTES_START)
                 ?: lock_range(fd, F_WRLCK, OWNER_BYTES_START + owner, 1);
    else if (rc == 0)
        rc = access == BACKING_EXCLUSIVE ? lock_range(fd, F_WRLCK, 0, 0) : lock_for_reading(fd);
    if (rc < 0)
        return errno == EAGAIN || errno == EACCES ? -EBUSY : last_errno();
    backing_mark(fd);
    return 0;
}

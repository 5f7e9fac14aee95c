#include "vhost/transport/strays.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/log.h"

#define SEARCH_BYTES 1024

struct attached {
    int fds[VHOST_REGIONS_MAX];
    int count;
} __attribute__((packed));

static struct stat probe;
static size_t distance; /* 0 when it is not known */

void strays_send_probe(int fd)
{
    struct vhost_message message = {.type = MSG_SET_OWNER, .flags = MSG_FLAG_VERSION};
    int file = memfd_create("probe", MFD_CLOEXEC), fds[VHOST_REGIONS_MAX];
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(fds))];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof(fds)),
                            .cmsg_level = SOL_SOCKET,
                            .cmsg_type = SCM_RIGHTS}};
    struct msghdr envelope = {.msg_iov = &(struct iovec){&message, MSG_HEADER_BYTES},
                              .msg_iovlen = 1,
                              .msg_control = &control,
                              .msg_controllen = sizeof(control)};

    for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
        fds[i] = file;
    memcpy(CMSG_DATA(&control.header), fds, sizeof(fds));
    if (file >= 0 && fstat(file, &probe) == 0)
        sendmsg(fd, &envelope, MSG_NOSIGNAL);
    close_fd(&file);
}

/* The search reads the library's stack. */
__attribute__((no_sanitize("address"))) static bool holds_probe(const struct attached *attached)
{
    struct stat file;

    if (attached->count != VHOST_REGIONS_MAX)
        return false;
    for (int i = 0; i < VHOST_REGIONS_MAX; i++)
        if (fstat(attached->fds[i], &file) < 0 || file.st_dev != probe.st_dev ||
            file.st_ino != probe.st_ino)
            return false;
    return true;
}

void strays_measure(struct vhost_message *message)
{
    for (size_t i = sizeof(*message); i < SEARCH_BYTES && !distance; i++)
        if (holds_probe((struct attached *)((char *)message + i)))
            distance = i;
    if (!strays_close(message))
        log_warning("with this release of DPDK, a faulty front end can make the daemon leak "
                    "descriptors");
}

int strays_peek(struct vhost_message *message)
{
    const struct attached *attached = (struct attached *)((char *)message + distance);

    return distance && attached->count ? attached->fds[0] : -1;
}

unsigned strays_close(struct vhost_message *message)
{
    if (!distance)
        return 0;

    struct attached *attached = (struct attached *)((char *)message + distance);
    int count = attached->count;
    ASSERT(count >= 0 && count <= VHOST_REGIONS_MAX);
    for (int i = 0; i < count; i++) {
        close(attached->fds[i]);
        attached->fds[i] = -1;
    }
    attached->count = 0;
    return count;
}

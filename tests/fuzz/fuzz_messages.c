/*
 * A front end's bytes and descriptors, through the real socket code, into a blk or SCSI controller
 * whose queues run. Whatever comes, the session can be closed, and leaves no descriptor behind.
 *
 * The input is a byte of options, then sends: a byte of descriptor kinds and one of their number,
 * two of length, and that many bytes. seeds.py writes the same format.
 */
#include <dirent.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/fuzz/support/drive.h"
#include "tests/fuzz/support/fuzz.h"
#include "vhost/blk/blk.h"
#include "vhost/scsi/virtio/controller.h"
#include "vhost/transport/own/connection.h"

#define SENDS_MAX 100
#define FDS_MAX 11
#define FILE_BYTES (256 * KIB)

enum fd_kind {
    FD_MEMORY,
    FD_RECORDS,
    FD_EVENT,
    FD_CHANNEL,
    FD_KINDS,
};

static unsigned count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    unsigned count = 0;

    CHECK(folder);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

static int make_file(void)
{
    int fd = memfd_create("fuzz", MFD_CLOEXEC);

    CHECK(fd >= 0 && ftruncate(fd, FILE_BYTES) == 0);
    return fd;
}

static struct vhost_controller *create(unsigned flags)
{
    struct vhost_blk_options options = {
        .common = {.name = "vm", .packed_ring = true, .migratable = flags & 2}};
    struct error error;

    if (flags & 1)
        CHECK(vhost_scsi_create(&options.common, false, &error) == 0);
    else
        CHECK(vhost_blk_create(&options, drive_create_part(512, (struct bdev_limits){0}), &error) ==
              0);
    return TAILQ_FIRST(&vhost_controllers);
}

static void send_next(struct input *input, int socket, const int fds[FD_KINDS])
{
    unsigned kind = take_number(input, 1) % FD_KINDS, count = take_number(input, 1) % (FDS_MAX + 1);
    char bytes[512];
    struct iovec iov = {bytes, take_number(input, 2) % sizeof(bytes)};
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(FDS_MAX * sizeof(int))];
    } space = {.bytes = {0}};

    take_bytes(input, bytes, iov.iov_len);
    space.header = (struct cmsghdr){CMSG_LEN(count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
    for (unsigned i = 0; i < count; i++)
        memcpy(CMSG_DATA(&space.header) + i * sizeof(int), &fds[kind], sizeof(int));
    sendmsg(socket,
            &(struct msghdr){.msg_iov = &iov,
                             .msg_iovlen = 1,
                             .msg_control = &space,
                             .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0},
            MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* Descriptors that come back are dropped with the bytes. */
static void discard_replies(int socket)
{
    while (recv(socket, (char[512]){0}, 512, MSG_DONTWAIT) > 0)
        ;
}

void fuzz_one(struct input *input)
{
    unsigned before = count_descriptors(), flags = take_number(input, 1);
    struct vhost_controller *controller = create(flags);
    int sockets[2], channel[2];

    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0 &&
          socketpair(AF_UNIX, SOCK_STREAM, 0, channel) == 0);
    int fds[FD_KINDS] = {make_file(), make_file(), eventfd(0, 0), channel[1]};

    /* Everything is sent first, so that half a message meets the end, and not a deadline. */
    for (unsigned sends = 0; input->left && sends < SENDS_MAX; sends++)
        send_next(input, sockets[0], fds);
    shutdown(sockets[0], SHUT_WR);
    if (flags & 4)
        shutdown(channel[0], SHUT_RDWR);

    struct connection *connection = connection_create(controller, sockets[1]);
    CHECK(connection);
    while (connection_serve(connection)) {
        discard_replies(sockets[0]);
        discard_replies(channel[0]);
        fuzz_turn();
    }
    connection_destroy(connection);

    for (unsigned i = 0; i < FD_KINDS; i++)
        close(fds[i]);
    close(sockets[0]);
    close(channel[0]);
    CHECK(controller->session_count == 0 && count_descriptors() == before);
}

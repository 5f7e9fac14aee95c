/* Opens one connection, up to the point where it can carry commands. */
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "nvme/tcp/association.h"

const char *nvme_tcp_take_greeting(const struct pdu_greeting *greeting, uint8_t wanted_digests,
                                   struct nvme_tcp_link *link)
{
    uint8_t digests = greeting->digests & (PDU_HEADER_DIGEST | PDU_DATA_DIGEST);

    if (greeting->common.type != PDU_IC_RESPONSE ||
        greeting->common.header_bytes != sizeof(*greeting) ||
        greeting->common.bytes != sizeof(*greeting) || greeting->version)
        return "does not speak NVMe/TCP 1.0";
    if (greeting->alignment >= PDU_ALIGNMENT_MAX / 4 || greeting->limit < PDU_DATA_BYTES_MIN)
        return "states limits that NVMe/TCP does not allow";
    if (digests != wanted_digests)
        return digests & ~wanted_digests ? "turns on digests that were not asked for"
                                         : "does not offer the digests that were asked for";
    link->digests = digests;
    link->alignment = (greeting->alignment + 1) * 4;
    link->pdu_bytes = align_down(greeting->limit, 4);
    link->capsule_bytes = PDU_ADMIN_CAPSULE_BYTES;
    return NULL;
}

static int open_socket(const struct nvme_tcp_path *path, int *fd)
{
    /*
     * Closing then resets the connection, also at the daemon's death. Otherwise the kernel would go
     * on for minutes trying to deliver old writes.
     */
    static const struct linger abortive = {.l_onoff = 1};
    static const int on = 1;

    *fd = socket(path->target.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (*fd < 0 || setsockopt(*fd, SOL_SOCKET, SO_LINGER, &abortive, sizeof(abortive)) < 0 ||
        setsockopt(*fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) < 0 ||
        (path->source.any.sa_family && bind(*fd, &path->source.any, sizeof(path->source)) < 0) ||
        (connect(*fd, &path->target.any, sizeof(path->target)) < 0 && errno != EINPROGRESS))
        return last_errno();
    return 0;
}

/* Until the connection stands, a send would block, or gives the reason why it never will. */
static int move_greeting(struct nvme_tcp_association *association, int fd, short direction,
                         struct pdu_greeting *greeting, uint64_t start_ns)
{
    char *next = (char *)greeting, *end = next + sizeof(*greeting);
    int rc = 0;

    while (rc == 0 && next < end) {
        ssize_t bytes = direction == POLLOUT ? send(fd, next, end - next, MSG_NOSIGNAL)
                                             : recv(fd, next, end - next, 0);

        if (bytes > 0)
            next += bytes;
        else if (bytes == 0)
            rc = -ECONNRESET;
        else
            rc = errno == EAGAIN ? nvme_tcp_pause(association, fd, direction, start_ns)
                                 : last_errno();
    }
    return rc;
}

int nvme_tcp_dial(struct nvme_tcp_association *association, struct nvme_tcp_link *link,
                  struct error *error)
{
    const struct nvme_tcp_path *path = &association->path;
    uint8_t digests = (association->terms.header_digest ? PDU_HEADER_DIGEST : 0) |
                      (association->terms.data_digest ? PDU_DATA_DIGEST : 0);
    struct pdu_greeting greeting = {{PDU_IC_REQUEST, 0, sizeof(greeting), 0, sizeof(greeting)},
                                    .digests = digests};
    uint64_t start = clock_ns();
    int rc;

    if ((rc = open_socket(path, &link->fd)) < 0 ||
        (rc = move_greeting(association, link->fd, POLLOUT, &greeting, start)) < 0)
        return fail(error, rc, "cannot connect to target %s%s%s: %s", path->title,
                    *path->source_host ? " from " : "", path->source_host, strerror(-rc));
    if ((rc = move_greeting(association, link->fd, POLLIN, &greeting, start)) < 0)
        return fail(error, rc, "target %s does not answer as NVMe/TCP without TLS does: %s",
                    path->title, strerror(-rc));

    const char *wrong = nvme_tcp_take_greeting(&greeting, digests, link);
    return wrong ? fail(error, -EPROTO, "target %s %s", path->title, wrong) : 0;
}

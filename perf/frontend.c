#include "perf/frontend.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

#define FEATURE_PROTOCOL BIT(30)
#define FLAG_VERSION 1U
#define FLAG_REPLY (1U << 2)
#define FLAG_NEED_REPLY (1U << 3)
#define MAX_CONFIG_BYTES 256
#define NO_FD (-1)

struct request {
    uint32_t code;
    const char *name;
};

#define REQUEST(name, code) static const struct request name = {code, #name}
REQUEST(GET_FEATURES, 1);
REQUEST(SET_FEATURES, 2);
REQUEST(SET_OWNER, 3);
REQUEST(SET_MEM_TABLE, 5);
REQUEST(SET_VRING_NUM, 8);
REQUEST(SET_VRING_ADDR, 9);
REQUEST(SET_VRING_BASE, 10);
REQUEST(GET_VRING_BASE, 11);
REQUEST(SET_VRING_KICK, 12);
REQUEST(SET_VRING_CALL, 13);
REQUEST(GET_PROTOCOL_FEATURES, 15);
REQUEST(SET_PROTOCOL_FEATURES, 16);
REQUEST(GET_QUEUE_NUM, 17);
REQUEST(SET_VRING_ENABLE, 18);
REQUEST(GET_CONFIG, 24);
REQUEST(GET_INFLIGHT_FD, 31);
REQUEST(SET_INFLIGHT_FD, 32);

struct header {
    uint32_t code, flags, size;
};

struct ring_state {
    uint32_t index, value;
};

union one_fd {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

/* `result` is that of a short or failed transfer. */
static int transfer_error(struct request request, ssize_t result, struct error *error)
{
    if (result >= 0 || errno == EPIPE || errno == ECONNRESET)
        return fail(error, -ECONNRESET, "the target disconnected at %s", request.name);
    if (errno == EAGAIN)
        return fail(error, -ETIMEDOUT,
                    "the target did not answer %s in time; is another VM connected?", request.name);
    return fail(error, last_errno(), "%s: %s", request.name, strerror(errno));
}

static int send_message(struct frontend *frontend, struct request request, uint32_t flags,
                        void *payload, uint32_t size, int fd, struct error *error)
{
    struct header header = {request.code, FLAG_VERSION | flags, size};
    struct iovec parts[] = {{&header, sizeof(header)}, {payload, size}};
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
    union one_fd control = {.bytes = {0}};

    if (fd != NO_FD) {
        control.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(sizeof(fd)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
        message.msg_control = &control;
        message.msg_controllen = sizeof(control);
    }
    ssize_t sent = sendmsg(frontend->fd, &message, MSG_NOSIGNAL);
    return sent == (ssize_t)(sizeof(header) + size) ? 0 : transfer_error(request, sent, error);
}

/* A descriptor that comes along is stored in `fd`, even on failure; without `fd` it is dropped. */
static int receive_bytes(struct frontend *frontend, struct request request, struct iovec rest,
                         int *fd, struct error *error)
{
    while (rest.iov_len) {
        union one_fd control;
        struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};

        if (fd && *fd == NO_FD) {
            message.msg_control = &control;
            message.msg_controllen = CMSG_LEN(sizeof(*fd));
        }
        ssize_t received = recvmsg(frontend->fd, &message, MSG_CMSG_CLOEXEC);
        if (received < 0 && errno == EINTR)
            continue;
        if (received <= 0)
            return transfer_error(request, received, error);
        struct cmsghdr *attached = CMSG_FIRSTHDR(&message);
        if (fd && attached && attached->cmsg_type == SCM_RIGHTS)
            memcpy(fd, CMSG_DATA(attached), sizeof(*fd));
        rest.iov_base = (char *)rest.iov_base + received;
        rest.iov_len -= received;
    }
    return 0;
}

static int receive_reply(struct frontend *frontend, struct request request, void *payload,
                         uint32_t size, int *fd, struct error *error)
{
    struct header header = {0};

    int rc = receive_bytes(frontend, request, (struct iovec){&header, sizeof(header)}, fd, error);
    if (rc < 0)
        return rc;
    if (header.code != request.code || !(header.flags & FLAG_REPLY))
        return fail(error, -EPROTO, "the answer to %s is not a vhost-user reply", request.name);
    if (header.size != size)
        return fail(error, -EPROTO, "the reply to %s has %u bytes, not %u", request.name,
                    header.size, size);
    return receive_bytes(frontend, request, (struct iovec){payload, size}, NULL, error);
}

/* Sends a request whose reply has the same shape, and replaces `payload` with it. */
static int exchange(struct frontend *frontend, struct request request, void *payload, uint32_t size,
                    int *fd, struct error *error)
{
    int rc = send_message(frontend, request, 0, payload, size, NO_FD, error);
    return rc < 0 ? rc : receive_reply(frontend, request, payload, size, fd, error);
}

static int get_u64(struct frontend *frontend, struct request request, uint64_t *value,
                   struct error *error)
{
    int rc = send_message(frontend, request, 0, NULL, 0, NO_FD, error);
    return rc < 0 ? rc : receive_reply(frontend, request, value, sizeof(*value), NULL, error);
}

static int set_u64(struct frontend *frontend, struct request request, uint64_t value, int fd,
                   struct error *error)
{
    return send_message(frontend, request, 0, &value, sizeof(value), fd, error);
}

static int set_ring_state(struct frontend *frontend, struct request request, unsigned index,
                          uint32_t value, struct error *error)
{
    struct ring_state state = {index, value};

    return send_message(frontend, request, 0, &state, sizeof(state), NO_FD, error);
}

int frontend_connect(struct frontend *frontend, const char *path, double timeout_seconds,
                     struct error *error)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t microseconds = (uint64_t)(timeout_seconds * 1e6) + 1;
    struct timeval timeout = {microseconds / 1000000, microseconds % 1000000};

    *frontend = (struct frontend){.fd = NO_FD};
    if (!*path || strlen(path) >= sizeof(address.sun_path))
        return fail(error, -ENAMETOOLONG, "a socket's path has 1 to %zu bytes",
                    sizeof(address.sun_path) - 1);
    memcpy(address.sun_path, path, strlen(path) + 1);
    frontend->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (frontend->fd < 0 ||
        setsockopt(frontend->fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)) < 0 ||
        setsockopt(frontend->fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)) < 0 ||
        connect(frontend->fd, (struct sockaddr *)&address, sizeof(address)) < 0)
        return fail(error, last_errno(), "cannot connect: %s", strerror(errno));
    return 0;
}

void frontend_close(struct frontend *frontend)
{
    close_fd(&frontend->fd);
}

int frontend_negotiate(struct frontend *frontend, uint64_t protocol_features, struct error *error)
{
    uint64_t offered = 0;

    int rc = get_u64(frontend, GET_FEATURES, &frontend->offered_features, error);
    if (rc < 0)
        return rc;
    if (!(frontend->offered_features & FEATURE_PROTOCOL))
        return fail(error, -ENOTSUP, "the target has no vhost-user protocol features");
    rc = get_u64(frontend, GET_PROTOCOL_FEATURES, &offered, error);
    if (rc < 0)
        return rc;
    frontend->protocol_features =
        offered & (protocol_features | BIT(PROTOCOL_MQ) | BIT(PROTOCOL_REPLY_ACK));
    frontend->max_queues = 1;
    rc = set_u64(frontend, SET_PROTOCOL_FEATURES, frontend->protocol_features, NO_FD, error);
    if (rc == 0 && (frontend->protocol_features & BIT(PROTOCOL_MQ)))
        rc = get_u64(frontend, GET_QUEUE_NUM, &frontend->max_queues, error);
    return rc < 0 ? rc : send_message(frontend, SET_OWNER, 0, NULL, 0, NO_FD, error);
}

int frontend_get_config(struct frontend *frontend, void *config, size_t bytes, struct error *error)
{
    struct config_space {
        uint32_t offset, size, flags;
        uint8_t bytes[MAX_CONFIG_BYTES];
    } space = {.size = bytes};

    if (!(frontend->protocol_features & BIT(PROTOCOL_CONFIG)))
        return fail(error, -ENOTSUP, "the target has no configuration space; is it a disk?");
    int rc = exchange(frontend, GET_CONFIG, &space, offsetof(struct config_space, bytes) + bytes,
                      NULL, error);
    memcpy(config, space.bytes, bytes);
    return rc;
}

int frontend_set_features(struct frontend *frontend, uint64_t features, struct error *error)
{
    return set_u64(frontend, SET_FEATURES, features | FEATURE_PROTOCOL, NO_FD, error);
}

int frontend_share_inflight(struct frontend *frontend, struct inflight_record *record,
                            unsigned queues, unsigned ring_size, struct error *error)
{
    int rc = 0;

    if (record->fd == NO_FD) {
        *record = (struct inflight_record){NO_FD, {.queues = queues, .ring_size = ring_size}};
        rc = exchange(frontend, GET_INFLIGHT_FD, &record->layout, sizeof(record->layout),
                      &record->fd, error);
    }
    if (rc == 0 && (record->fd == NO_FD || !record->layout.mmap_size))
        rc = fail(error, -EPROTO, "the target made no in-flight record; try --no-inflight");
    return rc < 0 ? rc
                  : send_message(frontend, SET_INFLIGHT_FD, 0, &record->layout,
                                 sizeof(record->layout), record->fd, error);
}

int frontend_set_memory(struct frontend *frontend, const struct guest_memory *memory,
                        struct error *error)
{
    struct {
        uint32_t regions, padding;
        uint64_t guest_address, size, user_address, mmap_offset;
    } table = {1, 0, GUEST_MEMORY_BASE, memory->size, (uintptr_t)memory->base, 0};
    bool acknowledged = frontend->protocol_features & BIT(PROTOCOL_REPLY_ACK);
    uint64_t refused = 0;

    int rc = send_message(frontend, SET_MEM_TABLE, acknowledged ? FLAG_NEED_REPLY : 0, &table,
                          sizeof(table), memory->fd, error);
    if (rc == 0 && acknowledged)
        rc = receive_reply(frontend, SET_MEM_TABLE, &refused, sizeof(refused), NULL, error);
    return refused ? fail(error, -EPROTO, "the target refused the guest's memory") : rc;
}

int frontend_set_up_ring(struct frontend *frontend, const struct frontend_ring *ring,
                         struct error *error)
{
    struct {
        uint32_t index, flags;
        uint64_t descriptors, device, driver, log;
    } addresses = {
        .index = ring->index,
        .descriptors = (uintptr_t)ring->areas.descriptors,
        .device = (uintptr_t)ring->areas.device,
        .driver = (uintptr_t)ring->areas.driver,
    };

    int rc = set_u64(frontend, SET_VRING_CALL, ring->index, ring->call_fd, error);
    if (rc == 0)
        rc = set_ring_state(frontend, SET_VRING_NUM, ring->index, ring->size, error);
    if (rc == 0)
        rc = set_ring_state(frontend, SET_VRING_BASE, ring->index, ring->base, error);
    if (rc == 0)
        rc = send_message(frontend, SET_VRING_ADDR, 0, &addresses, sizeof(addresses), NO_FD, error);
    return rc < 0 ? rc : set_u64(frontend, SET_VRING_KICK, ring->index, ring->kick_fd, error);
}

int frontend_enable_ring(struct frontend *frontend, unsigned index, struct error *error)
{
    return set_ring_state(frontend, SET_VRING_ENABLE, index, 1, error);
}

int frontend_sync(struct frontend *frontend, struct error *error)
{
    uint64_t features;

    int rc = get_u64(frontend, GET_FEATURES, &features, error);
    if (rc == -ECONNRESET)
        return fail(error, rc, "the target disconnected during set-up; see its log");
    return rc;
}

int frontend_stop_ring(struct frontend *frontend, unsigned index, struct error *error)
{
    struct ring_state state = {index, 0};

    return exchange(frontend, GET_VRING_BASE, &state, sizeof(state), NULL, error);
}

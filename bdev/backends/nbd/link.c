#include "bdev/backends/nbd/link.h"

#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <xxhash.h>

#include "base/clock.h"

/* What the NBD specification lets a client assume of a server that states no limit. */
#define DEFAULT_MAX_PAYLOAD (32 * MIB)
#define KEEPALIVE_S 10
#define SILENCE_MS 30000

void link_fail(struct link *link)
{
    const char *text = nbd_get_error() ?: "the server has closed the connection";
    const char *after_function = strncmp(text, "nbd_", 4) ? NULL : strstr(text, ": ");
    int code = nbd_get_errno();

    if (link->failure.code)
        return;
    error_format(&link->failure, code && code != ESTALE ? -code : -ECONNRESET, "%.300s",
                 after_function ? after_function + 2 : text);
    /* It can quote the server. */
    for (char *at = link->failure.text; *at; at++)
        if (*at < ' ' || *at > '~')
            *at = '?';
}

void link_start(struct link *link, const char *uri)
{
    struct nbd_handle *handle = nbd_create();

    *link = (struct link){handle, clock_ns() + LINK_TIMEOUT_S * NS_PER_S};
    if (!handle || nbd_set_uri_allow_local_file(handle, true) < 0 ||
        nbd_set_full_info(handle, true) < 0 ||
        nbd_add_meta_context(handle, LIBNBD_CONTEXT_BASE_ALLOCATION) < 0 ||
        nbd_aio_connect_uri(handle, uri) < 0)
        link_fail(link);
}

static void notify(struct link *link, short events)
{
    unsigned direction = nbd_aio_get_direction(link->handle);
    short ended = POLLHUP | POLLERR;
    int rc = 0;

    if (direction & LIBNBD_AIO_DIRECTION_READ && events & (POLLIN | ended))
        rc = nbd_aio_notify_read(link->handle);
    else if (direction & LIBNBD_AIO_DIRECTION_WRITE && events & (POLLOUT | ended))
        rc = nbd_aio_notify_write(link->handle);
    if (rc < 0 || nbd_aio_is_dead(link->handle))
        link_fail(link);
    else if (nbd_aio_is_closed(link->handle))
        error_format(&link->failure, -ECONNRESET, "the server has closed the connection");
}

void link_poll(struct link *link, int wake_fd, uint64_t deadline_ns)
{
    struct pollfd fds[] = {{wake_fd, POLLIN}, {-1}};
    uint64_t now = clock_ns();
    eventfd_t count;

    if (link->handle) {
        unsigned direction = nbd_aio_get_direction(link->handle);

        if (link->failure.code)
            return;
        fds[1].fd = nbd_aio_get_fd(link->handle);
        fds[1].events = (direction & LIBNBD_AIO_DIRECTION_READ ? POLLIN : 0) |
                        (direction & LIBNBD_AIO_DIRECTION_WRITE ? POLLOUT : 0);
        if (!link->is_up)
            deadline_ns = MIN(deadline_ns, link->deadline_ns);
    }
    poll(fds, 2, MIN((deadline_ns - MIN(deadline_ns, now)) / NS_PER_MS + 1, INT_MAX));
    if (fds[0].revents)
        eventfd_read(wake_fd, &count);
    if (fds[1].revents)
        notify(link, fds[1].revents);
    if (link->handle && !link->is_up && !link->failure.code && clock_ns() >= link->deadline_ns)
        error_format(&link->failure, -ETIMEDOUT, "the server has not answered in %d s",
                     LINK_TIMEOUT_S);
}

/* So that a host which vanishes ends the connection. A Unix socket refuses these, and needs none.
 */
static void watch_peer(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){KEEPALIVE_S}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){KEEPALIVE_S}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){SILENCE_MS}, sizeof(int));
}

/* Volume stores record it, so it is part of their format. */
static uint64_t hash_description(struct nbd_handle *handle)
{
    char *text = nbd_get_export_description(handle);
    uint64_t hash = text && *text ? XXH3_64bits(text, strlen(text)) : 0;

    free(text);
    return hash;
}

void link_accept(struct link *link, struct nbd_options *options, bool is_first)
{
    struct nbd_handle *handle = link->handle;
    int64_t size = nbd_get_size(handle);
    int64_t minimum = nbd_get_block_size(handle, LIBNBD_SIZE_MINIMUM);
    int64_t maximum = nbd_get_block_size(handle, LIBNBD_SIZE_MAXIMUM);
    bool read_only = nbd_is_read_only(handle) != 0;
    struct error *error = &link->failure;

    if (is_first) {
        options->size = options->size ?: (uint64_t)MAX(size, 0);
        options->block_size = options->block_size ?: MAX(minimum, 512);
        options->read_only |= read_only;
    }
    link->max_payload =
        align_down(maximum > 0 ? (uint64_t)maximum : DEFAULT_MAX_PAYLOAD, options->block_size);
    if (size < options->block_size)
        error_format(error, -ESTALE, "the export has less than one block of %u bytes",
                     options->block_size);
    else if ((uint64_t)size != options->size)
        error_format(error, -ESTALE, "the export has %ld bytes, where %lu are expected", size,
                     options->size);
    else if (read_only && !options->read_only)
        error_format(error, -ESTALE, "the export has become read-only");
    else if (minimum > options->block_size || !link->max_payload)
        error_format(error, -ESTALE,
                     "the server takes requests of %ld to %ld bytes, which does not suit blocks "
                     "of %u",
                     minimum, maximum, options->block_size);
    if (error->code)
        return;
    link->can_flush = nbd_can_flush(handle) > 0;
    link->can_fua = nbd_can_fua(handle) > 0;
    link->can_trim = nbd_can_trim(handle) > 0;
    link->can_zero = nbd_can_zero(handle) > 0;
    link->has_block_status = nbd_can_meta_context(handle, LIBNBD_CONTEXT_BASE_ALLOCATION) > 0;
    link->stamp = hash_description(handle);
    watch_peer(nbd_aio_get_fd(handle));
    link->is_up = true;
}

void link_close(struct link *link)
{
    if (link->is_up && !link->failure.code && nbd_aio_in_flight(link->handle) == 0)
        nbd_aio_disconnect(link->handle, 0);
    if (link->handle)
        nbd_close(link->handle);
    link->handle = NULL;
    link->is_up = false;
}

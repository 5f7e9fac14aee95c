/* Admin commands, one at a time, beside the keep-alive and one standing request for events. */
#include <poll.h>

#include "base/clock.h"
#include "nvme/core/status.h"
#include "nvme/tcp/association.h"

#define PAUSE_MS 20
/* A series of steps may take so many times as long as one. */
#define STEPS_TIMEOUT_FACTOR 6

void nvme_tcp_reply_done(void *reply, struct nvme_tcp_outcome outcome)
{
    *(struct nvme_tcp_reply *)reply = (struct nvme_tcp_reply){false, outcome};
}

static void post(struct nvme_tcp_association *association, uint8_t opcode,
                 struct nvme_tcp_reply *reply)
{
    reply->awaited = true;
    nvme_tcp_queue_submit_raw(association->admin, (struct nvme_command){opcode}, NULL, reply);
}

void nvme_tcp_await_event(struct nvme_tcp_association *association)
{
    post(association, NVME_AWAIT_EVENT, &association->event);
}

const char *nvme_tcp_maintain(struct nvme_tcp_association *association)
{
    struct nvme_tcp_reply *keep_alive = &association->keep_alive;
    struct nvme_tcp_queue *admin = association->admin;
    uint64_t now = clock_ns(), timeout_ns = association->terms.keep_alive_ms * NS_PER_MS;
    uint64_t since = association->keep_alive_ns ? now - association->keep_alive_ns : 0;

    nvme_tcp_queue_receive(admin);
    if (keep_alive->awaited && since > timeout_ns) {
        nvme_tcp_queue_fail(admin, "the target did not answer a keep-alive");
    } else if (keep_alive->outcome.status) {
        nvme_tcp_queue_fail(admin, "the target refused a keep-alive");
    } else if (!keep_alive->awaited && since > timeout_ns / 4) {
        association->keep_alive_ns = now;
        post(association, NVME_KEEP_ALIVE, keep_alive);
    }
    nvme_tcp_queue_send(admin);
    return admin->failure;
}

void nvme_tcp_begin_steps(struct nvme_tcp_association *association)
{
    association->deadline_ns =
        clock_ns() + STEPS_TIMEOUT_FACTOR * NS_PER_MS * association->terms.keep_alive_ms;
}

int nvme_tcp_pause(struct nvme_tcp_association *association, int fd, short events,
                   uint64_t start_ns)
{
    const struct nvme_tcp_waiter *waiter = &association->waiter;

    if (waiter->gives_up && waiter->gives_up(waiter->context))
        return -ECANCELED;
    if (clock_ns() >
        MIN(start_ns + association->terms.keep_alive_ms * NS_PER_MS, association->deadline_ns))
        return -ETIMEDOUT;
    poll(&(struct pollfd){fd, events}, 1, PAUSE_MS);
    if (association->keep_alive_ns)
        nvme_tcp_maintain(association);
    return 0;
}

int nvme_tcp_run(struct nvme_tcp_association *association, struct nvme_tcp_queue *queue,
                 struct nvme_command command, void *data, size_t bytes)
{
    struct nvme_tcp_reply *reply = &association->reply;
    uint64_t start = clock_ns();
    int rc = 0;

    reply->awaited = true;
    nvme_tcp_queue_submit_raw(queue, command, &(struct iovec){data, bytes}, reply);
    while (rc == 0 && reply->awaited && !queue->failure) {
        nvme_tcp_queue_send(queue);
        rc = nvme_tcp_pause(association, queue->link.fd, POLLIN, start);
        nvme_tcp_queue_receive(queue);
    }
    if (!reply->awaited)
        return reply->outcome.status;
    /* The command has `data` for as long as the queue works. */
    nvme_tcp_queue_fail(queue, rc == -ECANCELED ? "the wait was given up" : "no answer in time");
    nvme_tcp_queue_fail(association->admin, queue->failure);
    return rc ?: -ECONNRESET;
}

int nvme_tcp_admin(struct nvme_tcp_association *association, struct nvme_command command,
                   void *data, size_t bytes)
{
    return nvme_tcp_run(association, association->admin, command, data, bytes);
}

int nvme_tcp_read_log(struct nvme_tcp_association *association, uint8_t log, uint32_t nsid,
                      uint64_t offset, void *to, size_t bytes)
{
    return nvme_tcp_admin(association,
                          (struct nvme_command){NVME_GET_LOG, .nsid = nsid,
                                                .dword10 = (bytes / 4 - 1) << 16 | log,
                                                .dword12 = offset, .dword13 = offset >> 32},
                          to, bytes);
}

int nvme_tcp_check(const struct nvme_tcp_association *association, int status, const char *step,
                   struct error *error)
{
    char text[NVME_STATUS_TEXT_BYTES];

    if (status == 0)
        return 0;
    return fail(
        error, status < 0 ? status : -EIO, "target %s: %s failed: %s", association->path.title,
        step, (status < 0 ? association->admin->failure : NULL) ?: nvme_status_text(status, text));
}

static int identify(void *association, enum nvme_identify_kind kind, uint32_t nsid, void *page)
{
    return nvme_tcp_admin(association,
                          (struct nvme_command){NVME_IDENTIFY, .nsid = nsid, .dword10 = kind}, page,
                          NVME_PAGE);
}

struct nvme_identifier nvme_tcp_identifier(struct nvme_tcp_association *association)
{
    return (struct nvme_identifier){identify, association, association->path.title};
}

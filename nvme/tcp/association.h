/*
 * An association: a host's link to one controller, over one path, with its admin queue and the
 * connections of its I/O queues. It ends for good with any of them. One thread at a time may use
 * it, off the reactors. The calls block, and no step waits longer than the keep-alive time-out.
 */
#pragma once

#include "base/reactor.h"
#include "nvme/core/identify.h"
#include "nvme/tcp/path.h"
#include "nvme/tcp/queue.h"

#define NVME_TCP_SETTLE_MS_MAX 1000000

/* This is asked several times a second during each wait. */
struct nvme_tcp_waiter {
    bool (*gives_up)(void *context); /* may be NULL */
    void *context;
};

struct nvme_tcp_reply {
    bool awaited;
    struct nvme_tcp_outcome outcome;
};

struct nvme_tcp_association {
    struct nvme_tcp_path path;
    struct nvme_tcp_terms terms;
    struct nvme_tcp_waiter waiter;
    uint64_t deadline_ns; /* for all steps together, so that a target cannot draw them out */

    uint16_t controller_id;
    uint64_t capabilities;
    struct nvme_identity identity; /* not of a discovery controller */
    /* For so long after its connections were closed, the controller may still run a command. */
    uint32_t settle_ms;

    int admin_fd;
    struct nvme_tcp_queue *admin;
    struct nvme_tcp_reply reply, keep_alive, event;
    uint64_t keep_alive_ns; /* when the last was sent; 0 while none are to be */
    unsigned link_count;
    struct nvme_tcp_link links[REACTORS_MAX];
};

/* Connects the admin queue, and enables the controller. */
int nvme_tcp_associate(const struct nvme_tcp_path *path, const struct nvme_tcp_terms *terms,
                       struct nvme_tcp_waiter waiter, struct nvme_tcp_association **opened,
                       struct error *error);
/* Connects the I/O queues, whose `links` are then ready for nvme_tcp_queue_start(). */
int nvme_tcp_connect_queues(struct nvme_tcp_association *association, unsigned count,
                            struct error *error);
/* Tells a controller that still answers that no more is to come. */
void nvme_tcp_shut_down(struct nvme_tcp_association *association);
/*
 * Closes the connections, so that nothing that is still unsent leaves this host. It accepts NULL.
 */
void nvme_tcp_dissociate(struct nvme_tcp_association *association);

/*
 * Moves the admin queue on without waiting, and keeps the association alive if it is called several
 * times in each keep-alive time-out. It returns why the association has ended, or NULL.
 */
const char *nvme_tcp_maintain(struct nvme_tcp_association *association);
/* Gives a series of steps a deadline of their own. */
void nvme_tcp_begin_steps(struct nvme_tcp_association *association);

/* These return a status, as in nvme/core/status.h. A negative one has ended the association. */
int nvme_tcp_admin(struct nvme_tcp_association *association, struct nvme_command command,
                   void *data, size_t bytes);
int nvme_tcp_read_log(struct nvme_tcp_association *association, uint8_t log, uint32_t nsid,
                      uint64_t offset, void *to, size_t bytes);
/* Like nvme_check(), with the cause if the association has ended. */
int nvme_tcp_check(const struct nvme_tcp_association *association, int status, const char *step,
                   struct error *error);
struct nvme_identifier nvme_tcp_identifier(struct nvme_tcp_association *association);
/* Sends an Asynchronous Event Request, whose answer comes in `event`. */
void nvme_tcp_await_event(struct nvme_tcp_association *association);

/* This is for nvme/tcp/. */
void nvme_tcp_reply_done(void *reply, struct nvme_tcp_outcome outcome);
/* Runs a command on a queue that has nvme_tcp_reply_done(). The outcome is left in `reply`. */
int nvme_tcp_run(struct nvme_tcp_association *association, struct nvme_tcp_queue *queue,
                 struct nvme_command command, void *data, size_t bytes);
/*
 * Waits a moment for `events` on `fd`, within the step that began at `start_ns`. It returns 0 or a
 * negative errno.
 */
int nvme_tcp_pause(struct nvme_tcp_association *association, int fd, short events,
                   uint64_t start_ns);
/* Opens a connection and exchanges greetings. `link->fd` is the caller's, also after a failure. */
int nvme_tcp_dial(struct nvme_tcp_association *association, struct nvme_tcp_link *link,
                  struct error *error);
/* Fills `link` from the controller's greeting. Returns what is wrong with that, or NULL. */
const char *nvme_tcp_take_greeting(const struct pdu_greeting *greeting, uint8_t wanted_digests,
                                   struct nvme_tcp_link *link);

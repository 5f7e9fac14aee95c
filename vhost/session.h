/*
 * One front end's connection to a controller: what it has set up, and a state machine for each of
 * its queues. A queue runs when it has been given a kick descriptor and is enabled, whatever the
 * others do, since firmware starts only one. A change to anything that a running queue uses drains
 * it first, and starts it again afterwards.
 *
 * All of these need the controller's lock. None runs on a reactor.
 */
#pragma once

#include "vhost/controller.h"

struct session_queue {
    uint32_t size;
    uint64_t descriptors, driver_area, device_area;
    struct ring_position position;
    int kick_fd, call_fd;
    bool has_addresses, started, enabled;
    bool broken; /* not to run until it is set up again */
    bool has_run;
    /* We stopped it cleanly and were then told a position, which outranks the in-flight record. */
    bool reseed;
    struct vhost_queue *running;

    struct reactor *reactor; /* chosen at its first start */
    bool pinned;             /* by the operator */
    uint64_t earlier_requests, surveyed_requests;
};

/* The in-flight records of all queues. */
struct inflight_area {
    struct mapping *mapping;
    char *records;
    size_t bytes;
    unsigned queue_count;
};

struct vhost_session {
    struct vhost_controller *controller;
    int id; /* unique among the sessions that are open */
    uint64_t features, protocol_features;
    struct guest_memory memory;
    struct inflight_area inflight;
    struct dirty_log log;
    struct session_queue queues[VHOST_QUEUES_MAX];
    unsigned running_count; /* may be read with no lock */
    TAILQ_ENTRY(vhost_session) link;
};

/* Returns false when the controller takes no more. */
bool session_open(struct vhost_session *session, struct vhost_controller *controller, int id);
/* Waits for the session's I/O, and gives back all that the front end shared. */
void session_release(struct vhost_session *session);
/* After the release. Takes the session off its controller. */
void session_close(struct vhost_session *session);

void session_stop_queues(struct vhost_session *session);
void session_start_queues(struct vhost_session *session);
/* For a running queue. See vhost_queue_try_stop(). */
bool session_move_queue(struct vhost_session *session, unsigned index, struct reactor *reactor,
                        bool hurry, uint64_t timeout_ns);

/*
 * Applies a message that has no descriptor, and whose size and queue index have been checked.
 * Returns 1 when it has turned the message into the reply, 0, or a negative errno.
 */
int session_apply(struct vhost_session *session, struct vhost_message *message,
                  struct error *error);

/* These take over what they are given. */
void session_set_memory(struct vhost_session *session, const struct guest_memory *memory);
void session_set_inflight(struct vhost_session *session, struct inflight_area area);
void session_set_log(struct vhost_session *session, struct dirty_log log);
void session_set_kick(struct vhost_session *session, unsigned index, int fd);
void session_set_call(struct vhost_session *session, unsigned index, int fd);

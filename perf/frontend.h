/*
 * The front end's side of a vhost-user connection: the messages that QEMU sends, in its order,
 * for any kind of device. Calls block until the reply or the time-out; one thread at a time.
 */
#pragma once

#include "base/error.h"
#include "perf/chain.h"
#include "perf/guest_memory.h"

enum protocol_feature {
    PROTOCOL_MQ = 0,
    PROTOCOL_REPLY_ACK = 3,
    PROTOCOL_CONFIG = 9,
    PROTOCOL_INFLIGHT_SHMFD = 12,
};

struct frontend {
    int fd;
    uint64_t offered_features;
    uint64_t protocol_features; /* as negotiated */
    uint64_t max_queues;
};

/* The target's record of the requests in flight, which the front end keeps across connections. */
struct inflight_record {
    int fd; /* -1 until the target has made it */
    struct {
        uint64_t mmap_size, mmap_offset;
        uint16_t queues, ring_size;
        uint32_t padding;
    } layout;
};

struct frontend_ring {
    unsigned index;
    unsigned size;
    uint32_t base;
    struct ring_areas areas;
    int kick_fd, call_fd;
};

int frontend_connect(struct frontend *frontend, const char *path, double timeout_seconds,
                     struct error *error);
void frontend_close(struct frontend *frontend);

/* Learns the target's features, and takes those of the protocol features that it offers. */
int frontend_negotiate(struct frontend *frontend, uint64_t protocol_features, struct error *error);

int frontend_get_config(struct frontend *frontend, void *config, size_t bytes, struct error *error);
int frontend_set_features(struct frontend *frontend, uint64_t features, struct error *error);

/* Hands the record to the target, which first makes it if need be. Set the features first. */
int frontend_share_inflight(struct frontend *frontend, struct inflight_record *record,
                            unsigned queues, unsigned ring_size, struct error *error);

int frontend_set_memory(struct frontend *frontend, const struct guest_memory *memory,
                        struct error *error);
int frontend_set_up_ring(struct frontend *frontend, const struct frontend_ring *ring,
                         struct error *error);
int frontend_enable_ring(struct frontend *frontend, unsigned index, struct error *error);

/* Returns when the target has handled all that was sent. */
int frontend_sync(struct frontend *frontend, struct error *error);

/* Returns when the target has let go of the ring. */
int frontend_stop_ring(struct frontend *frontend, unsigned index, struct error *error);

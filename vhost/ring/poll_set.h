/*
 * The queues of one reactor. The busy ones are polled in every turn. The quiet ones are looked at
 * every few microseconds, so that hundreds of them cost a busy neighbour next to nothing, and ask
 * for kicks once the reactor has slept. All of this runs on that reactor only.
 */
#pragma once

#include "vhost/ring/queue.h"

#define REACTOR_QUEUES_MAX 8192

struct poll_set {
    struct vhost_queue **queues; /* the busy ones first */
    unsigned count, busy_count;
    uint64_t next_review, next_sweep; /* ticks */
    uint64_t review_ticks, review_ticks_a_queue, sweep_ticks;
};

void poll_set_init(struct poll_set *poll_set);
void poll_set_add(struct poll_set *poll_set, struct vhost_queue *queue);
void poll_set_remove(struct poll_set *poll_set, struct vhost_queue *queue);
void poll_set_mark_busy(struct poll_set *poll_set, struct vhost_queue *queue);

/* Moves queues between busy and quiet. The poller calls it once `next_review` has come. */
void poll_set_review(struct poll_set *poll_set, uint64_t now);

/* Asks every guest for kicks. Returns false when there is work after all. */
bool poll_set_prepare_sleep(struct poll_set *poll_set);
/* Must follow each poll_set_prepare_sleep(), whether or not the reactor slept. */
void poll_set_resume(struct poll_set *poll_set);

/*
 * The queues of one reactor. The busy ones are polled in every turn. The quiet ones are looked at
 * every few microseconds, so that hundreds of them cost a busy neighbour next to nothing, and ask
 * for kicks once the reactor has slept. On that reactor only.
 */
#pragma once

#include "vhost/ring/queue.h"

#define ROSTER_QUEUES_MAX 8192

struct roster {
    struct vhost_queue **queues; /* the busy ones first */
    unsigned count, busy_count;
    uint64_t next_review, next_sweep; /* ticks */
    uint64_t review_ticks, review_ticks_a_queue, sweep_ticks;
};

void roster_init(struct roster *roster);
void roster_add(struct roster *roster, struct vhost_queue *queue);
void roster_remove(struct roster *roster, struct vhost_queue *queue);
void roster_mark_busy(struct roster *roster, struct vhost_queue *queue);

/* Moves queues between busy and quiet. Due at roster->next_review. */
void roster_review(struct roster *roster, uint64_t now);

/* Asks every guest for kicks. Returns false when there is work after all. */
bool roster_prepare_sleep(struct roster *roster);
void roster_resume(struct roster *roster);

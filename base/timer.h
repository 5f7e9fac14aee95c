/* One-shot timers, which run at the start of a reactor's turn. A timer belongs to one reactor. */
#pragma once

#include "base/util.h"

#define TIMERS_MAX 65536 /* on one reactor; each user asserts its share */

/* The owner zeroes a timer and sets `fire`. A timer is no longer set when `fire` is called. */
struct timer {
    void (*fire)(struct timer *timer);
    unsigned place; /* in the heap, from 1; 0 when it is not set */
};

static inline bool timer_is_set(const struct timer *timer)
{
    return timer->place;
}

/* The rest is a reactor's own. Others use timer_set() and timer_cancel() of base/reactor.h. */
struct timer_heap {
    uint64_t earliest; /* UINT64_MAX when it is empty */
    unsigned count;
    struct timer_entry *entries;
};

void timer_heap_init(struct timer_heap *heap);
void timer_heap_free(struct timer_heap *heap);
void timer_heap_set(struct timer_heap *heap, struct timer *timer, uint64_t due);
void timer_heap_cancel(struct timer_heap *heap, struct timer *timer);
void timer_heap_fire(struct timer_heap *heap, uint64_t now);

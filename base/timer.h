/* One-shot timers, which run at the start of a reactor's turn. A timer belongs to one reactor. */
#pragma once

#include "base/util.h"

#define TIMERS_MAX 65536 /* on one reactor; each user asserts its share */

/* The owner zeroes a timer and sets `fire`. A timer is no longer set when `fire` is called. */
struct timer {
    void (*fire)(struct timer *timer);
    unsigned place; /* in the heap, from 1; 0 when it is not set */
};

/* Sets a timer for `due`, in ticks, or moves it if it is set. It runs on the timer's reactor. */
void timer_set(struct timer *timer, uint64_t due);
/* Does nothing to a timer that is not set. It runs on the timer's reactor. */
void timer_cancel(struct timer *timer);

static inline bool timer_is_set(const struct timer *timer)
{
    return timer->place;
}

/* The rest is for base/reactor.c only. */
struct timer_heap {
    uint64_t earliest; /* UINT64_MAX when it is empty */
    unsigned count;
    struct timer_entry *entries;
};

void timer_heap_init(struct timer_heap *heap);
void timer_heap_free(struct timer_heap *heap);
void timer_heap_fire(struct timer_heap *heap, uint64_t now);

#include "base/timer.h"

struct timer_entry {
    uint64_t due;
    struct timer *timer;
};

#define HEAP_BYTES ((TIMERS_MAX + 1) * sizeof(struct timer_entry))

void timer_heap_init(struct timer_heap *heap)
{
    *heap = (struct timer_heap){.earliest = UINT64_MAX, .entries = pages_alloc(HEAP_BYTES)};
    ASSERT(heap->entries);
}

void timer_heap_free(struct timer_heap *heap)
{
    pages_free(heap->entries, HEAP_BYTES);
}

static void put(struct timer_heap *heap, unsigned place, struct timer_entry entry)
{
    heap->entries[place] = entry;
    entry.timer->place = place;
}

/* Puts `entry` where it belongs, starting from a vacant place. */
static void sift(struct timer_heap *heap, unsigned place, struct timer_entry entry)
{
    const struct timer_entry *entries = heap->entries;

    for (; place > 1 && entries[place / 2].due > entry.due; place /= 2)
        put(heap, place, entries[place / 2]);
    for (unsigned child; (child = 2 * place) <= heap->count; place = child) {
        child += child < heap->count && entries[child + 1].due < entries[child].due;
        if (entries[child].due >= entry.due)
            break;
        put(heap, place, entries[child]);
    }
    put(heap, place, entry);
    heap->earliest = entries[1].due;
}

void timer_heap_set(struct timer_heap *heap, struct timer *timer, uint64_t due)
{
    ASSERT(timer->place || heap->count < TIMERS_MAX);
    sift(heap, timer->place ?: ++heap->count, (struct timer_entry){due, timer});
}

void timer_heap_cancel(struct timer_heap *heap, struct timer *timer)
{
    unsigned place = timer->place;

    if (!place)
        return;
    timer->place = 0;

    struct timer_entry last = heap->entries[heap->count--];
    if (last.timer != timer)
        sift(heap, place, last);
    else if (heap->count == 0)
        heap->earliest = UINT64_MAX;
}

void timer_heap_fire(struct timer_heap *heap, uint64_t now)
{
    /* The count bounds the turn, should a timer set itself for a time that has passed. */
    for (unsigned left = heap->count; left && heap->earliest <= now; left--) {
        struct timer *timer = heap->entries[1].timer;

        timer_heap_cancel(heap, timer);
        timer->fire(timer);
    }
}

/* A one-time signal from any thread, a reactor included, to one thread that may block. */
#pragma once

#include "base/util.h"

/* An event starts as all zeros. It may be freed as soon as a wait for it has succeeded. */
struct event {
    uint32_t state;
};

/* Wakes the waiter, who then sees all that the caller has written. It never blocks. */
void event_signal(struct event *event);
bool event_is_signalled(const struct event *event);
/* Blocks until the event is signalled, with no deadline. Reactors must not wait. */
void event_wait(struct event *event);
/* Returns false when the time has run out. */
bool event_wait_for(struct event *event, uint64_t timeout_ns);

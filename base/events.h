/*
 * What has happened lately, for those who follow it. Reactors must not call these functions.
 * Nothing here takes the control lock, and posting waits for no reader: one that falls behind loses
 * the oldest events.
 */
#pragma once

#include "base/name.h"

#define EVENTS_KEPT 4096

struct event_entry {
    uint64_t id;      /* from 0 in each process, with no gaps */
    uint64_t time_ms; /* since 1970 */
    const char *type; /* "created", "deleted", "changed", "status", "connected", "disconnected" */
    const char *kind; /* "bdev", "store", "controller", ... */
    char name[NAME_BYTES];
    char text[256];
};

/* `type` and `kind` must be string literals. The caller logs the event, if that is worth it. */
void events_post(const char *type, const char *kind, const char *name, const char *format, ...)
    PRINTF(4);

/*
 * Copies up to `room` events, from `first` or the oldest that is kept, and returns how many. With
 * none to copy, it waits for one until clock_ns() is `deadline_ns`.
 */
unsigned events_read(uint64_t first, struct event_entry *entries, unsigned room,
                     uint64_t deadline_ns);
/* Returns the id that the next event will have. */
uint64_t events_next_id(void);

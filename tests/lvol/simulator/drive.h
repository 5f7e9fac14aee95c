/*
 * A drive that does the worst that a store must put up with. It has a volatile cache, ends requests
 * in any order, tears writes at any sector, and returns rubbish for what was discarded or never
 * written. There is one, on a manual reactor.
 */
#pragma once

#include "bdev/core/bdev.h"

#define DRIVE_BYTES_MAX (768 * KIB)
#define POISON 0xdb

enum crash {
    CRASH_POWER,   /* the cache is lost */
    CRASH_PROCESS, /* it is kept, and may be lost by a later cut */
    CRASH_KINDS,
};

extern struct drive {
    struct bdev bdev;
    uint64_t requests; /* so far */
    uint64_t crash_at; /* the request on whose arrival it crashes; 0 for none */
    enum crash crash;
    bool crashed; /* all requests fail until drive_restart() */
    bool ignores_guest_flush;
    uint64_t writes;
} drive;

/* Every choice of a run comes from this. */
extern uint64_t seed;
uint64_t pick(uint64_t bound);

void drive_start(uint32_t block_size, uint64_t size);
void drive_stop(void);
void drive_crash_now(enum crash crash);
void drive_restart(void);
/* Spoils a byte for good, as rot does. */
void drive_damage(uint64_t offset);

/*
 * The drives under a simulated mirror, on a manual reactor. Each has a volatile cache of its own,
 * ends requests in any order, takes its data at the last moment, and can fail or hang.
 */
#pragma once

#include "bdev/core/bdev.h"

#define DRIVES 4
#define SECTOR 512
#define DATA_OFFSET (12 * KIB)
#define SECTORS 64 /* of the mirror */
#define DRIVE_SECTORS (DATA_OFFSET / SECTOR + SECTORS)

extern struct drive {
    struct bdev bdev;
    bool plugged;
    enum {
        DRIVE_WORKS,
        DRIVE_FAILS, /* a write that fails may have landed in part */
        DRIVE_HANGS,
    } mood;
    /* `cache` is what reads see, and `medium` what a power cut leaves. */
    uint8_t cache[DRIVE_SECTORS][SECTOR], medium[DRIVE_SECTORS][SECTOR];
} drives[DRIVES];

enum aim {
    AIM_NOWHERE,
    AIM_JOIN,  /* at the write of a superblock that calls a further leg in sync */
    AIM_SUPER, /* at a write of any superblock */
};

extern struct fate {
    uint64_t requests, crash_at; /* so far, and that on whose arrival all drives stop; 0 for none */
    enum aim aim;                /* where that crash may come sooner */
    bool cuts_power;             /* at that moment; otherwise only the process dies */
    bool crashed;                /* all requests fail until this is cleared */
} fate;

/* Every choice of a run comes from this. */
extern uint64_t seed;
uint64_t pick(uint64_t bound);

void drives_start(void);
void drives_crash(void);
/* A new drive in its place, with rubbish where the data will go. */
void drive_renew(struct drive *drive);
void drive_plug(struct drive *drive);
/* Its requests in flight fail, and its cache is lost. */
void drive_unplug(struct drive *drive);

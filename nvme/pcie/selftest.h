/*
 * Tries all that the driver asks of a drive, and DESTROYS a namespace. All of this runs with the
 * control lock.
 */
#pragma once

#include "base/error.h"

enum nvme_verdict {
    NVME_PASSED,
    NVME_SKIPPED, /* the driver would not ask that of this drive */
    NVME_WRONG,
    NVME_NOT_RUN, /* an earlier check has left the drive unusable */
};

struct nvme_selftest {
    const char *address;
    const char *serial; /* nothing is written to a drive that has another */
    uint32_t nsid;      /* 0: the first that can be served */
    unsigned quirks;
    /* For each check. `quirk` is 0, or the one that avoids what has gone wrong. */
    void (*report)(void *context, const char *check, enum nvme_verdict verdict, const char *detail,
                   unsigned quirk);
    void *context;
};

/* Fails only if it cannot begin. The drive must not be open. */
int nvme_selftest(const struct nvme_selftest *test, struct error *error);

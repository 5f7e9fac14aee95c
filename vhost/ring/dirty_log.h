/*
 * The log of guest pages that we have written, for a live migration (vhost-user, "Migration"):
 * one bit for each 4 KiB of guest-physical memory. QEMU clears a bit and then copies the page, so
 * a page is marked after it is written, and before its request is published.
 */
#pragma once

#include "vhost/ring/memory.h"

/* All zeros when there is none. It does not change while a queue uses it. */
struct dirty_log {
    struct mapping *mapping;
    uint8_t *bits;
    uint64_t bytes;
};

/*
 * Marks the pages of a range, which lies within one region of `memory` and is mapped at `host`. Any
 * thread may call it.
 */
void dirty_log_mark(const struct dirty_log *log, const struct guest_memory *memory,
                    const void *host, uint64_t bytes);

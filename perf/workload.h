/*
 * What one queue asks of its disk: the kind and offset of each request, and the check of what
 * came back. A workload belongs to one thread.
 */
#pragma once

#include "base/error.h"
#include "base/util.h"
#include "perf/io.h"
#include "perf/options.h"
#include "perf/random.h"
#include "perf/verify.h"

/* The mix is drawn from the low bits of the number whose high bits give the offset. */
#define MIX_RANGE (1U << 20)

struct disk_geometry {
    uint64_t size_bytes;
    uint32_t sector_bytes;
    bool read_only;
};

struct workload {
    uint64_t remaining; /* requests that may still start; set it to 0 to drain */
    uint64_t random;
    uint64_t first_offset;
    uint64_t blocks;
    uint64_t cursor;
    struct verifier *verifier; /* NULL without --verify */
    uint32_t block_bytes;
    uint32_t reads_below, writes_below; /* bounds in MIX_RANGE; above them lie flushes */
    bool sequential;
    bool reading_back;
};

/*
 * Sets up queue `queue` of the `queues` that drive disk number `disk`. A sequential or verified
 * workload gets its own part of the disk; others share all of it.
 */
int workload_init(struct workload *workload, const struct options *options,
                  const struct disk_geometry *geometry, unsigned disk, unsigned queue,
                  unsigned queues, struct error *error);
void workload_destroy(struct workload *workload);

/* With nothing in flight: from now on, read each block that --verify wrote, once. */
void workload_start_read_back(struct workload *workload);

/* The memory for one queue's data buffers. Fails if `queues` of those would not fit in RAM. */
int workload_buffers_size(const struct options *options, uint64_t queues, size_t *bytes,
                          struct error *error);

/* Gives request `index` its part of that memory, filled with incompressible data. */
void workload_assign_buffer(struct workload *workload, const struct options *options, void *buffers,
                            unsigned index, struct io *io);

void workload_begin_verified(struct workload *workload, struct io *io);

/* Chooses the kind and offset of the next request. `remaining` must not be 0. */
static inline void workload_next(struct workload *workload, struct io *io)
{
    uint64_t random = random_next(&workload->random);
    uint32_t mix = random & (MIX_RANGE - 1);
    uint64_t block = random_below(random, workload->blocks);

    workload->remaining--;
    io->kind = (mix >= workload->reads_below) + (mix >= workload->writes_below);
    if (workload->sequential) {
        block = workload->cursor;
        workload->cursor += io->kind != IO_FLUSH;
        if (workload->cursor == workload->blocks)
            workload->cursor = 0;
    }
    io->offset = workload->first_offset + block * workload->block_bytes;
    if (unlikely(workload->verifier))
        workload_begin_verified(workload, io);
}

/* Takes a request that succeeded. Fails if verification does. */
static inline int workload_complete(struct workload *workload, const struct io *io,
                                    struct error *error)
{
    if (likely(!workload->verifier) || io->kind == IO_FLUSH)
        return 0;
    return verifier_end(workload->verifier, io, error);
}

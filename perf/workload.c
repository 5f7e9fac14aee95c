#include "perf/workload.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#define BUFFER_ALIGNMENT 4096

static int check_geometry(const struct options *options, const struct disk_geometry *geometry,
                          struct error *error)
{
    if (geometry->read_only && options_write(options))
        return fail(error, -EROFS, "the disk is read-only, and the workload has writes");
    if (options->block_bytes % geometry->sector_bytes)
        return fail(error, -EINVAL, "--block-size must be a multiple of the disk's %u-byte blocks",
                    geometry->sector_bytes);
    if (options->size_bytes > geometry->size_bytes)
        return fail(error, -EINVAL, "--size is more than the disk's %" PRIu64 " bytes",
                    geometry->size_bytes);
    return 0;
}

/* Where part `index` starts when `total` is cut into `parts` nearly equal ones. */
static uint64_t part_start(uint64_t total, unsigned index, unsigned parts)
{
    return (uint64_t)((__uint128_t)total * index / parts);
}

static uint64_t part_size(uint64_t total, unsigned index, unsigned parts)
{
    return part_start(total, index + 1, parts) - part_start(total, index, parts);
}

int workload_init(struct workload *workload, const struct options *options,
                  const struct disk_geometry *geometry, unsigned disk, unsigned queue,
                  unsigned queues, struct error *error)
{
    int rc = check_geometry(options, geometry, error);
    if (rc < 0)
        return rc;

    uint64_t size_bytes = options->size_bytes ? options->size_bytes : geometry->size_bytes;
    uint64_t blocks = size_bytes / options->block_bytes;
    bool own_part = options->sequential || options->verify;
    uint64_t needed = (own_part ? queues : 1) * (options->verify ? options->depth : 1);
    if (blocks < needed)
        return fail(error, -EINVAL,
                    "%" PRIu64 " bytes hold %" PRIu64 " blocks, and this workload needs "
                    "%" PRIu64 ": lower --block-size%s",
                    size_bytes, blocks, needed, options->verify ? " or --depth" : "");

    uint64_t seed = options->seed;
    seed = random_next(&seed) ^ ((uint64_t)disk << 32 | queue);
    double data_range = MIX_RANGE * (1 - options->flush_percent / 100);
    *workload = (struct workload){
        .remaining = options->count ? part_size(options->count, queue, queues) : UINT64_MAX,
        .random = random_next(&seed),
        .first_offset = own_part ? part_start(blocks, queue, queues) * options->block_bytes : 0,
        .blocks = own_part ? part_size(blocks, queue, queues) : blocks,
        .block_bytes = options->block_bytes,
        .reads_below = (uint32_t)(data_range * (options->read_percent / 100)),
        .writes_below = (uint32_t)data_range,
        .sequential = options->sequential,
    };
    if (!options->verify)
        return 0;
    return verifier_create(&workload->verifier, workload->first_offset, workload->blocks,
                           workload->block_bytes, options_write(options), error);
}

void workload_destroy(struct workload *workload)
{
    verifier_destroy(workload->verifier);
    workload->verifier = NULL;
}

void workload_start_read_back(struct workload *workload)
{
    workload->reading_back = true;
    workload->remaining = verifier_written_count(workload->verifier);
}

void workload_begin_verified(struct workload *workload, struct io *io)
{
    if (workload->reading_back) {
        io->kind = IO_READ;
        io->offset = verifier_written_offset(workload->verifier, workload->remaining);
    }
    if (io->kind != IO_FLUSH)
        verifier_begin(workload->verifier, io, random_next(&workload->random));
}

static size_t buffer_stride(const struct options *options)
{
    return align_up(options->block_bytes + options->misalign_bytes, BUFFER_ALIGNMENT);
}

int workload_buffers_size(const struct options *options, uint64_t queues, size_t *bytes,
                          struct error *error)
{
    uint64_t ram_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);

    *bytes = buffer_stride(options) * options->depth;
    if (*bytes > ram_bytes / 4 * 3 / queues)
        return fail(error, -ENOMEM,
                    "the buffers (%" PRIu64 " x %zu bytes) would take over three quarters of "
                    "this machine's memory: lower --depth or --block-size",
                    queues, *bytes);
    return 0;
}

void workload_assign_buffer(struct workload *workload, const struct options *options, void *buffers,
                            unsigned index, struct io *io)
{
    uint64_t state = random_next(&workload->random);

    io->buffer = (char *)buffers + index * buffer_stride(options) + options->misalign_bytes;
    for (size_t done = 0; done < options->block_bytes; done += sizeof(state)) {
        uint64_t word = random_next(&state);
        memcpy((char *)io->buffer + done, &word, sizeof(word));
    }
}

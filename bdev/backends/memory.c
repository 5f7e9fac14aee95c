#include "bdev/backends/memory.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/available_memory.h"
#include "base/iov.h"

/* The copy runs on the reactor, whose other queues wait meanwhile. So a turn makes one piece. */
#define MALLOC_PIECE_BYTES (32 * KIB)
/* A copy waits for memory. So each is put off by two requests, while its first page is fetched. */
#define COPIES_AHEAD 2
/* A longer copy gives way for one turn, so that short ones are published before it is made. */
#define SHORT_BYTES (16 * KIB)
#define PREFETCH_BYTES (4 * KIB)

/* One disk's long copies on one reactor. */
struct lane {
    struct bdev_io_list long_ones;
    struct lane *next;
} CACHE_ALIGNED;

static struct copier {
    struct poller poller; /* on the reactor only while copies wait */
    struct bdev_io_list waiting;
    unsigned count;         /* of `waiting` */
    struct lane *last_lane; /* of a ring of those that are not empty, which take turns */
    int64_t credit;         /* long copies get as many bytes as short ones have had */
    bool gave_way;
} CACHE_ALIGNED copiers[REACTORS_MAX];

struct malloc_bdev {
    struct bdev bdev;
    char *data;
    struct lane lanes[]; /* one for each reactor */
};

static int set_geometry(struct bdev *bdev, const struct bdev_memory_options *options,
                        struct error *error)
{
    int rc;

    if ((rc = bdev_check_name(options->name, error)) < 0 ||
        (rc = bdev_check_block_size(options->block_size, error)) < 0)
        return rc;
    if (options->num_blocks == 0 || options->num_blocks > BDEV_SIZE_MAX / options->block_size)
        return fail(error, -EINVAL, "num_blocks must be from 1 to %llu",
                    BDEV_SIZE_MAX / options->block_size);
    bdev->block_size = options->block_size;
    bdev->physical_block_size = options->physical_block_size;
    bdev->size = options->num_blocks * options->block_size;
    return 0;
}

static int register_or_destroy(struct bdev *bdev, int rc, const struct bdev_memory_options *options,
                               struct bdev **created, struct error *error)
{
    if (rc == 0)
        rc = bdev_register(bdev, options->name, options->uuid, error);
    if (rc < 0)
        bdev->ops->destroy(bdev);
    else
        *created = bdev;
    return rc;
}

static void null_submit(struct bdev *bdev, struct bdev_io *io)
{
    bdev_complete(io, 0);
}

static void null_destroy(struct bdev *bdev)
{
    free(bdev);
}

const struct bdev_ops bdev_null_ops = {"null", "Null disk", null_submit, null_destroy};

int bdev_null_create(const struct bdev_memory_options *options, struct bdev **created,
                     struct error *error)
{
    struct bdev *bdev = must_alloc(sizeof(*bdev));

    bdev->ops = &bdev_null_ops;
    return register_or_destroy(bdev, set_geometry(bdev, options, error), options, created, error);
}

static void copy_oldest(struct bdev_io_list *list)
{
    struct bdev_io *io = bdev_io_list_pop(list);

    ASSERT(io);
    char *data = *bdev_io_scratch(io, char *);

    if (io->op == BDEV_READ)
        iov_scatter(io->iov, io->iov_count, 0, data, io->length);
    else if (io->op == BDEV_WRITE)
        iov_gather(data, io->iov, io->iov_count, 0, io->length);
    else if (io->op != BDEV_FLUSH)
        memset(data, 0, io->zeros_written = io->length);
    bdev_complete(io, 0);
}

static void add_long_one(struct lane *lane, struct bdev_io *io)
{
    struct copier *copier = &copiers[reactor_self->index];

    if (!lane->long_ones.first) {
        struct lane *last = copier->last_lane ?: lane;

        lane->next = last->next;
        copier->last_lane = last->next = lane;
    }
    bdev_io_list_push(&lane->long_ones, io);
}

static void copy_long_one(void)
{
    struct copier *copier = &copiers[reactor_self->index];
    struct lane *lane = copier->last_lane->next;

    copier->credit -= lane->long_ones.first->length;
    copy_oldest(&lane->long_ones);
    if (lane->long_ones.first)
        copier->last_lane = lane;
    else if (lane == copier->last_lane)
        copier->last_lane = NULL;
    else
        copier->last_lane->next = lane->next;
}

static unsigned copy_rest(struct poller *poller)
{
    struct copier *copier = &copiers[reactor_self->index];
    unsigned count = copier->count;

    for (; copier->count; copier->count--)
        copy_oldest(&copier->waiting);
    copier->gave_way = count && copier->last_lane && !copier->gave_way;
    if (copier->gave_way)
        return count;
    for (copier->credit = MAX(copier->credit, 1); copier->last_lane && copier->credit > 0; count++)
        copy_long_one();
    copier->credit = 0;
    if (!copier->last_lane)
        reactor_remove_poller(reactor_self, poller);
    return count;
}

static uint64_t forbid_sleep(struct poller *poller)
{
    return 0;
}

static void malloc_submit(struct bdev *bdev, struct bdev_io *io)
{
    struct copier *copier = &copiers[reactor_self->index];
    struct malloc_bdev *disk = container_of(bdev, struct malloc_bdev, bdev);
    char *data = disk->data + io->offset;

    *bdev_io_scratch(io, char *) = data;
    if (!copier->count && !copier->last_lane) {
        copier->poller = (struct poller){.poll = copy_rest, .prepare_sleep = forbid_sleep};
        reactor_add_poller(reactor_self, POLL_DEVICE, &copier->poller);
    }
    if (unlikely(io->length > SHORT_BYTES)) {
        add_long_one(&disk->lanes[reactor_self->index], io);
        return;
    }
    for (uint64_t at = 0; at < MIN(io->length, PREFETCH_BYTES); at += CACHE_LINE)
        __builtin_prefetch(data + at, 0, 2); /* not as far as the first level, which is small */
    copier->credit += io->length;
    bdev_io_list_push(&copier->waiting, io);
    if (copier->count == COPIES_AHEAD)
        copy_oldest(&copier->waiting);
    else
        copier->count++;
}

static void malloc_destroy(struct bdev *bdev)
{
    struct malloc_bdev *disk = container_of(bdev, struct malloc_bdev, bdev);

    pages_free(disk->data, bdev->size);
    free(disk);
}

const struct bdev_ops bdev_malloc_ops = {"malloc", "Malloc disk", malloc_submit, malloc_destroy};

/* Taking every page now keeps page faults off the reactors, and a later shortage off all disks. */
static int take_memory(struct malloc_bdev *disk, const char *name, struct error *error)
{
    uint64_t size = disk->bdev.size, available = available_memory_bytes();

    if (size > available || !(disk->data = pages_alloc(size)))
        return fail(error, -ENOMEM, "bdev '%s' needs %llu MiB of memory, and %llu MiB is available",
                    name, size / MIB, available / MIB);
    madvise(disk->data, size, MADV_HUGEPAGE);
    for (uint64_t offset = 0; offset < size; offset += 4 * KIB)
        store_relaxed(&disk->data[offset], 0);
    return 0;
}

int bdev_malloc_create(const struct bdev_memory_options *options, struct bdev **created,
                       struct error *error)
{
    struct malloc_bdev *disk = must_alloc(sizeof(*disk) + reactor_count * sizeof(disk->lanes[0]));
    uint32_t piece_bytes = MAX(MALLOC_PIECE_BYTES, options->block_size);

    disk->bdev.ops = &bdev_malloc_ops;
    disk->bdev.limits = (struct bdev_limits){.max_transfer_bytes = piece_bytes,
                                             .max_discard_bytes = piece_bytes,
                                             .max_zeroes_bytes = piece_bytes,
                                             .max_pieces = 1};
    int rc = set_geometry(&disk->bdev, options, error);
    if (rc == 0)
        rc = take_memory(disk, options->name, error);
    return register_or_destroy(&disk->bdev, rc, options, created, error);
}

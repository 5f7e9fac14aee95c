/*
 * A stripe's requests. The splitter has cut reads and writes at the edges of strips, so each goes
 * on to one leg in place. A flush, or a discard of any length, becomes one child request for each
 * leg.
 */
#include <stdlib.h>

#include "bdev/core/pool.h"
#include "bdev/layers/raid/internal.h"

#define FAN_SLOTS 64

struct stripe {
    struct raid_bdev common;
    unsigned leg_count, strip_shift;
    struct bdev *legs[RAID_LEGS_MAX];
    struct bdev_pool pool;
};

struct fan {
    struct bdev_io *parent;
    struct bdev_pool *pool;
    unsigned awaited;
    int status;
    struct fan_child {
        struct bdev_io io;
        struct fan *fan;
    } children[];
};

/* How many of the array's bytes before `offset` lie on this leg. */
static uint64_t bytes_before(const struct stripe *stripe, unsigned leg, uint64_t offset)
{
    uint64_t strip = offset >> stripe->strip_shift, row = strip / stripe->leg_count;
    unsigned holder = strip % stripe->leg_count;

    return ((row + (leg < holder)) << stripe->strip_shift) +
           (leg == holder ? offset - (strip << stripe->strip_shift) : 0);
}

static void child_done(struct bdev_io *io)
{
    struct fan *fan = container_of(io, struct fan_child, io)->fan;

    fan->status = fan->status ?: io->status;
    if (--fan->awaited == 0) {
        bdev_complete(fan->parent, fan->status);
        bdev_pool_give(fan->pool, fan);
    }
}

static void fan_out(struct bdev_pool *pool, struct bdev_io *io, void *slot)
{
    struct stripe *stripe = container_of(pool, struct stripe, pool);
    struct fan *fan = slot;

    *fan = (struct fan){io, pool};
    for (unsigned leg = 0; leg < stripe->leg_count; leg++) {
        struct bdev_io *child = &fan->children[leg].io;

        fan->children[leg].fan = fan;
        bdev_child_init(child, io, child_done);
        if (io->op == BDEV_DISCARD) {
            uint64_t start = bytes_before(stripe, leg, io->offset);

            child->offset = stripe->common.data_offset + start;
            child->length = bytes_before(stripe, leg, io->offset + io->length) - start;
            if (!child->length)
                continue;
        }
        fan->awaited++;
        bdev_submit_child(stripe->legs[leg], child);
    }
}

static void submit(struct bdev *bdev, struct bdev_io *io)
{
    struct stripe *stripe = container_of(bdev, struct stripe, common.bdev);

    io->paid = false; /* each leg's limits count what that leg does */
    if (unlikely(io->op == BDEV_FLUSH || io->op == BDEV_DISCARD)) {
        void *slot = bdev_pool_take(&stripe->pool, io);

        if (slot)
            fan_out(&stripe->pool, io, slot);
        return;
    }

    unsigned leg = (io->offset >> stripe->strip_shift) % stripe->leg_count;
    io->offset = stripe->common.data_offset + bytes_before(stripe, leg, io->offset);
    bdev_forward(stripe->legs[leg], io);
}

static void destroy(struct bdev *bdev)
{
    struct stripe *stripe = container_of(bdev, struct stripe, common.bdev);

    bdev_pool_free(&stripe->pool);
    free(stripe);
}

const struct bdev_ops raid_stripe_ops = {"raid", "Raid Volume", submit, destroy};

struct bdev *stripe_new(struct raid *raid, const struct raid_super *super)
{
    struct stripe *stripe = must_alloc(sizeof(*stripe));

    stripe->common.bdev = (struct bdev){
        &raid_stripe_ops, super->data_bytes * super->leg_count, super->block_size,
        .limits = {.boundary_bytes = super->strip_bytes, .discards_cross_boundary = true}};
    stripe->leg_count = super->leg_count;
    stripe->strip_shift = __builtin_ctz(super->strip_bytes);
    for (unsigned i = 0; i < stripe->leg_count; i++)
        stripe->legs[i] = raid->slots[i].leg->user.bdev;
    stripe->pool.start = fan_out;
    bdev_pool_init(&stripe->pool, sizeof(struct fan) + stripe->leg_count * sizeof(struct fan_child),
                   FAN_SLOTS);
    return &stripe->common.bdev;
}

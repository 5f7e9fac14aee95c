/* Making and freeing a mirror's bdev and its legs. */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/dma.h"
#include "bdev/layers/raid/mirror.h"

_Static_assert(4 * RAIDS_MAX <= TIMERS_MAX / 16, "each mirror has four timers");

static void probe(struct bdev *bdev, struct bdev_finding *finding)
{
    const struct mirror *mirror = mirror_of(bdev);
    unsigned count = __builtin_popcount(mirror_in_sync(mirror));
    bool rebuilds = mirror_live(mirror) & ~mirror_in_sync(mirror);

    if (count < mirror->leg_count)
        bdev_finding_raise(finding, BDEV_DEGRADED, rebuilds ? "rebuilding" : "leg_lost",
                           "the mirror has %u of its %u legs in sync%s", count, mirror->leg_count,
                           rebuilds ? ", and another is being rebuilt" : "");
}

static bool survives_without(const struct bdev *bdev, const struct bdev *child)
{
    const struct mirror *mirror = mirror_of(bdev);

    foreach_leg (index, mirror_in_sync(mirror))
        if (mirror->legs[index]->bdev != child)
            return true;
    return false;
}

static void destroy(struct bdev *bdev)
{
    /* raid_stop() has yet to close the ledger, and then gives up the bdev's hold. */
}

const struct bdev_ops raid_mirror_ops = {
    "raid", "Raid Volume", mirror_submit, destroy, probe, .survives_without = survives_without};
static const struct bdev_ops inside_ops = {"raid", "Raid Volume", mirror_submit_inside};

static size_t pages_bytes(const struct mirror *mirror)
{
    return (size_t)RAID_PAGES * raid_page_bytes(mirror->common.bdev.block_size);
}

struct mirror_leg *mirror_leg_new(struct mirror *mirror, unsigned index, struct bdev *bdev)
{
    struct mirror_leg *leg = must_alloc(sizeof(*leg) + reactor_count * sizeof(leg->in_flight[0]));

    leg->mirror = mirror;
    leg->bdev = bdev;
    leg->index = index;
    leg->pages = dma_alloc(pages_bytes(mirror));
    ASSERT(leg->pages);
    mirror->holds++;
    return leg;
}

struct mirror *mirror_new(struct raid *raid, const struct raid_super *super, const uint8_t *dirty)
{
    static unsigned made;
    struct mirror *mirror = must_alloc(sizeof(*mirror));
    struct bdev *bdev = &mirror->common.bdev;

    *bdev = (struct bdev){&raid_mirror_ops, super->data_bytes, super->block_size};
    mirror->inside = *bdev;
    mirror->inside.ops = &inside_ops;
    mirror->inside.stats = must_alloc(reactor_count * sizeof(*bdev->stats));
    memcpy(mirror->inside.name, raid->name, NAME_BYTES);
    bdev->limits.max_transfer_bytes = MIRROR_TRANSFER_BYTES;
    bdev->limits.boundary_bytes = MIN(super->region_bytes, RAID_REGION_BYTES_MIN);

    mirror->holds = 1;
    mirror->leg_count = super->leg_count;
    mirror->region_shift = __builtin_ctzll(super->region_bytes);
    mirror->region_count = howmany(super->data_bytes, super->region_bytes);
    mirror->watch_ticks =
        ticks_from_ns(raid->settings.timeout_ms * NS_PER_MS) / MIRROR_WATCH_ROUNDS;
    mirror->home = reactors[made++ % reactor_count];
    mirror->states = must_alloc(mirror->region_count);
    mirror->touched = must_alloc(mirror->region_count);
    mirror->unsynced = must_alloc(mirror->region_count);
    for (unsigned region = 0; region < mirror->region_count; region++)
        mirror->unsynced[region] = dirty[region / 8] >> region % 8 & 1;

    mirror->claimed = super->in_sync;
    mirror->masks = 0x101U * super->in_sync;
    foreach_leg (index, super->in_sync) {
        struct raid_leg *leg = raid->slots[index].leg;

        mirror->legs[index] = leg->mirrored = mirror_leg_new(mirror, index, leg->user.bdev);
    }
    mirror->ledger.super = *super;
    ledger_init(mirror);
    mirror_requests_init(mirror);
    return mirror;
}

struct question {
    struct mirror_leg *leg;
    bool answer;
};

static void drop(void *argument)
{
    struct question *question = argument;

    question->answer = mirror_drop(question->leg, -ENODEV);
}

bool mirror_leg_detach(struct mirror_leg *leg)
{
    struct mirror *mirror = leg->mirror;
    struct question question = {leg};

    reactor_call(mirror->home, drop, &question);
    if (!question.answer)
        return false;
    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], mirror_abandon_dropped, mirror);
    reactor_call(mirror->home, ledger_review, mirror);
    return true;
}

static void look_for_requests(void *argument)
{
    struct question *question = argument;

    question->answer |= question->leg->in_flight[reactor_self->index].count ||
                        load_relaxed(&question->leg->is_telling);
}

bool mirror_leg_is_idle(const struct mirror_leg *leg)
{
    struct question question = {(struct mirror_leg *)leg};

    for (unsigned i = 0; i < reactor_count; i++)
        reactor_call(reactors[i], look_for_requests, &question);
    reactor_call(leg->mirror->home, look_for_requests, &question);
    return !question.answer;
}

void mirror_leg_free(struct mirror_leg *leg)
{
    struct mirror *mirror = leg->mirror;

    dma_free(leg->pages, pages_bytes(mirror));
    free(leg);
    mirror_put(mirror);
}

void mirror_put(struct mirror *mirror)
{
    if (--mirror->holds)
        return;
    mirror_requests_free(mirror);
    free(mirror->inside.stats);
    free(mirror->states);
    free(mirror->touched);
    free(mirror->unsynced);
    free(mirror);
}

uint64_t raid_dirty_bytes(const struct raid *raid)
{
    const struct mirror *mirror = mirror_of(raid->bdev);
    uint64_t count = 0;

    for (unsigned region = 0; region < mirror->region_count; region++)
        count += load_relaxed(&mirror->states[region]) != REGION_CLEAN;
    return MIN(count << mirror->region_shift, raid->bdev->size);
}

/*
 * Bringing the legs of a mirror in sync. A resync after a crash, the catching up of a leg that was
 * away, and the rebuild of a new one are one job: it copies the unsynced regions from the first leg
 * in sync to all others. For a new leg all regions are marked first, so a rebuild that is cut short
 * goes on where it was.
 */
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "bdev/core/children.h"
#include "bdev/jobs/copy.h"
#include "bdev/layers/raid/mirror.h"

uint64_t raid_rebuild_rate;

static int lock(struct copy *copy, uint64_t offset, uint64_t length)
{
    range_lock_take(&container_of(copy->source, struct mirror, inside)->lock, offset,
                    offset + length);
    return 0;
}

static void unlock(struct copy *copy, uint64_t offset, uint64_t copied)
{
    range_lock_give(&container_of(copy->source, struct mirror, inside)->lock);
}

static uint64_t region_length(const struct mirror *mirror, unsigned region)
{
    return MIN(BIT(mirror->region_shift),
               mirror->inside.size - ((uint64_t)region << mirror->region_shift));
}

static bool has_several_legs(const struct mirror *mirror)
{
    return __builtin_popcount(mirror_live(mirror)) > 1;
}

/*
 * If the source has a bad sector or is dropped, the region is copied again from the next leg in
 * sync. That also rewrites the sector.
 */
static int copy_region(struct job *job, struct mirror *mirror, unsigned region, struct error *error)
{
    struct copy copy = {job,
                        &mirror->inside,
                        &mirror->inside,
                        (uint64_t)region << mirror->region_shift,
                        region_length(mirror, region),
                        .skips_flush = true,
                        .lock = lock,
                        .unlock = unlock};
    unsigned untried = mirror_in_sync(mirror);
    int rc;

    do {
        store_relaxed(&mirror->source, __builtin_ctz(untried));
        rc = copy_run(&copy, error);
        untried &= (untried - 1) & mirror_in_sync(mirror);
    } while (rc < 0 && untried && !job_cancelled(job) && has_several_legs(mirror));
    return rc;
}

static int sync_region(struct job *job, struct mirror *mirror, unsigned region, struct error *error)
{
    uint8_t *state = &mirror->unsynced[region], expected = REGION_SYNCING;

    __atomic_store_n(state, REGION_SYNCING, __ATOMIC_SEQ_CST);

    int rc = copy_region(job, mirror, region, error);
    uint8_t outcome = rc == 0 && has_several_legs(mirror) ? REGION_SYNCED : REGION_UNSYNCED;
    __atomic_compare_exchange_n(state, &expected, outcome, false, __ATOMIC_SEQ_CST,
                                __ATOMIC_SEQ_CST);
    return rc;
}

static int run(struct job *job, void *context, struct error *error)
{
    struct mirror *mirror = context;
    unsigned to_join = mirror_live(mirror) & ~mirror_in_sync(mirror);
    int rc = 0;

    for (unsigned region = 0; rc == 0 && region < mirror->region_count; region++)
        if (load_relaxed(&mirror->unsynced[region]))
            rc = sync_region(job, mirror, region, error);
    if (rc == 0 && has_several_legs(mirror) && (rc = ledger_join(mirror)) < 0)
        return fail(error, rc, "cannot write the superblocks of mirror '%s'", mirror->inside.name);
    if (!job_cancelled(job) && (!has_several_legs(mirror) || (to_join & ~mirror_live(mirror))))
        return fail(error, -EIO, "mirror '%s' has lost the leg that it was bringing in sync",
                    mirror->inside.name);
    return rc;
}

static void finish(struct job *job, void *context, int rc)
{
    struct raid *raid = ((struct mirror *)context)->common.raid;

    raid->job = NULL;
    raid->paused = rc < 0;
}

static uint64_t unsynced_bytes(const struct mirror *mirror)
{
    uint64_t bytes = 0;

    for (unsigned region = 0; region < mirror->region_count; region++)
        if (load_relaxed(&mirror->unsynced[region]))
            bytes += region_length(mirror, region);
    return bytes;
}

static bool has_unsynced(const struct mirror *mirror)
{
    for (unsigned region = 0; region < mirror->region_count; region++)
        if (load_relaxed(&mirror->unsynced[region]) == REGION_UNSYNCED)
            return true;
    return false;
}

bool raid_has_work(const struct raid *raid)
{
    const struct mirror *mirror = raid->bdev ? mirror_of(raid->bdev) : NULL;

    return mirror && raid->settings.level == RAID_MIRROR && !raid->job &&
           has_several_legs(mirror) &&
           (mirror_live(mirror) != mirror_in_sync(mirror) || has_unsynced(mirror));
}

bool raid_is_paused(const struct raid *raid)
{
    return raid->paused && raid_has_work(raid);
}

int raid_start_job(struct raid *raid, struct error *error)
{
    static const struct job_ops resync = {"resync", run, finish},
                                rebuild = {"rebuild", run, finish};

    if (!raid_has_work(raid))
        return 0;

    struct mirror *mirror = mirror_of(raid->bdev);
    unsigned to_join = mirror_live(mirror) & ~mirror_in_sync(mirror);
    struct job *job = job_create(to_join ? &rebuild : &resync, mirror, error);
    if (!job)
        return error->code;
    job_use(job, raid->bdev, BDEV_CLAIM_NONE, error);
    foreach_leg (index, to_join)
        job_name_object(job, raid->slots[index].name);
    job_set_total(job, unsynced_bytes(mirror));
    job_set_rate(job, raid_rebuild_rate);
    raid->job = job;
    raid->paused = false;

    int rc = job_start(job, error);
    if (rc < 0)
        raid->job = NULL;
    return rc;
}

void raid_stop_job(struct raid *raid, const char *why)
{
    if (raid->job)
        job_stop(raid->job, why);
}

int raid_check_fit(const struct raid *raid, const struct bdev *bdev, struct error *error)
{
    const struct mirror *mirror = mirror_of(raid->bdev);
    uint64_t needed = mirror->common.data_offset + mirror->common.data_bytes;

    if (bdev->size < needed || bdev->block_size > raid->bdev->block_size)
        return fail(
            error, -EINVAL,
            "bdev '%s' does not fit mirror '%s', which needs %lu bytes in blocks of at most "
            "%u",
            bdev->name, raid->name, needed, raid->bdev->block_size);
    return 0;
}

int raid_enlist(struct raid *raid, unsigned slot, bool whole, struct error *error)
{
    struct mirror *mirror = mirror_of(raid->bdev);
    struct raid_leg *leg = raid->slots[slot].leg;
    struct bdev *bdev = leg->user.bdev;

    if (raid_check_fit(raid, bdev, error) < 0)
        return error->code;
    /* An old superblock must not vouch for data that is about to be overwritten. */
    if (whole && leg->label.kind != LABEL_NONE && raid_label_erase(bdev, error) < 0)
        return error->code;
    /* The job would count regions as copied that this leg has not had. */
    raid_stop_job(raid, "a leg was added, and a new job takes over");
    raid->paused = false;
    leg->mirrored = mirror_leg_new(mirror, slot, bdev);

    int rc = ledger_add(leg->mirrored, whole);
    leg->state = LEG_ACTIVE;
    bdev_add_child(raid->bdev, bdev);
    if (rc == 0 && mirror_live(mirror) & BIT(slot))
        return 0;
    leg_retire(raid, slot, "the superblocks could not be written");
    return fail(error, rc ?: -EIO, "cannot add bdev '%s' to mirror '%s': %s", bdev->name,
                raid->name, raid->slots[slot].trouble);
}

/* A leg that was away may be in another's slot, since slots are seated only by who is there. */
static unsigned reseat(struct raid *raid, unsigned slot, unsigned seat)
{
    struct raid_slot other = raid->slots[seat];

    if (other.leg && other.leg->state != LEG_LEFT_OUT)
        return slot;
    raid->slots[seat] = raid->slots[slot];
    raid->slots[slot] = other;
    return seat;
}

void raid_welcome(struct raid *raid, unsigned slot, bool adopt)
{
    struct raid_leg *leg = raid->slots[slot].leg;
    const struct raid_super *own = &leg->label.super;
    struct raid_super head = ledger_super(mirror_of(raid->bdev));
    const char *objection = leg_objection(raid, leg, adopt);
    struct error error;

    if (!objection && (own->level != RAID_MIRROR || raid_has_diverged(&head, own)))
        objection = "it has been used without the other legs, and may hold writes that they lack";
    if (objection) {
        leg_leave_out(raid, slot, objection);
        return;
    }

    bool is_member = raid_is_member(&head, own);
    if (is_member)
        slot = reseat(raid, slot, own->slot);
    if (raid_enlist(raid, slot, !is_member || slot != own->slot, &error) == 0)
        log_info("mirror '%s' has its leg '%s' back", raid->name, leg->user.bdev->name);
    else if (leg->state == LEG_WAITING)
        leg_leave_out(raid, slot, error.text);
}

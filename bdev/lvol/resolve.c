/* What becomes of a move that was cut short. bdev/lvol/transit.h has the rules. */
#include "base/clock.h"
#include "base/control.h"
#include "base/log.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/transit.h"

#define RETRY_NS (100 * NS_PER_MS)

enum verdict {
    WAIT,
    KEEP,
    DISCARD,
};

static LIST_HEAD(, lvol_mover) movers;
static bool has_job, is_wanted;

void lvol_mover_add(struct lvol_mover *mover)
{
    LIST_INSERT_HEAD(&movers, mover, link);
}

void lvol_mover_remove(struct lvol_mover *mover)
{
    for (size_t i = 0; i < ARRAY_SIZE(mover->stores) && mover->stores[i]; i++)
        lvol_foreach (mover->stores[i], lvol)
            if (lvol->mover == mover)
                lvol->mover = NULL;
    LIST_REMOVE(mover, link);
}

void lvol_movers_stop(struct lvol_store *store)
{
    for (struct lvol_mover *mover = LIST_FIRST(&movers); mover;) {
        if (mover->stores[0] != store && mover->stores[1] != store) {
            mover = LIST_NEXT(mover, link);
            continue;
        }
        mover->stop(mover);
        mover = LIST_FIRST(&movers);
    }
}

/* The volume that is a bdev under this layer's UUID, if that is another. */
static const struct lvol *twin_of(const struct lvol *lvol)
{
    const struct bdev *bdev;
    char name[UUID_STR_LEN];

    uuid_unparse_lower(lvol->record.uuid, name);
    bdev = bdev_find(name, NULL);
    return bdev && bdev->ops == &lvol_ops && lvol_of(bdev) != lvol ? lvol_of(bdev) : NULL;
}

static const struct lvol *giver_of(const struct lvol *arrived)
{
    const struct lvol_store *source = lvol_store_with_uuid(arrived->record.transit.peer);

    if (source)
        lvol_foreach (source, lvol)
            if (lvol_is_of_move(lvol, arrived->record.transit.id))
                return lvol;
    return NULL;
}

/* Sets `witness` to the store whose record the verdict rests on, if there is one. */
static enum verdict judge(const struct lvol *lvol, struct lvol_store **witness)
{
    const struct lvol_transit *transit = &lvol->record.transit;
    const struct lvol *other;

    *witness = NULL;
    if (!transit->state || lvol->mover)
        return WAIT;
    if (transit->state == LVOL_ARRIVING)
        return DISCARD;
    if (transit->remote)
        return WAIT;
    if (transit->state == LVOL_ARRIVED && (other = giver_of(lvol))) {
        *witness = other->store;
        return other->record.transit.state == LVOL_HANDED_OVER ? KEEP : WAIT;
    }
    if (!(other = twin_of(lvol)) || other->record.transit.state)
        return WAIT;
    *witness = other->store;
    return DISCARD;
}

static int claim(const struct lvol_store *store)
{
    return store ? bdev_claim(store->base, &(struct error){0}) : 0;
}

static bool carry_out(struct lvol *lvol, enum verdict verdict)
{
    const struct lvol_record record = lvol->record;
    struct lvol_store *store = lvol->store;
    struct error error;
    const char *outcome = record.transit.state == LVOL_HANDED_OVER
                              ? "has moved away, and is deleted"
                              : "is a copy that was not used, and is deleted";

    if ((verdict == KEEP ? lvol_keep : lvol_discard)(store, record.transit.id, &error) < 0) {
        log_error("the move of '%s/%s' cannot be resolved: %s", store->catalog.name, record.name,
                  error.text);
        return false;
    }
    log_info("'%s/%s' %s", store->catalog.name, record.name,
             verdict == KEEP ? "has been moved here" : outcome);
    return true;
}

/* Returns whether it has done something, after which every list may have changed. */
static bool resolve_one(bool *is_blocked)
{
    struct lvol_store *store, *witness;
    struct lvol_mover *mover;

    LIST_FOREACH (mover, &movers, link)
        if (mover->abandoned && claim(mover->stores[0]) == 0) {
            mover->stop(mover);
            return true;
        } else if (mover->abandoned) {
            *is_blocked = true;
        }
    TAILQ_FOREACH (store, &lvol_stores, link)
        lvol_foreach (store, lvol) {
            enum verdict verdict =
                store->read_only || load_relaxed(&store->failed) ? WAIT : judge(lvol, &witness);

            if (verdict == WAIT)
                continue;
            /* With the claim, the witness's record is not one that is yet to reach its drive. */
            if (claim(store) < 0 || claim(witness) < 0) {
                *is_blocked = true;
                break;
            }
            if (carry_out(lvol, verdict))
                return true;
            break;
        }
    return false;
}

static bool resolve_all(void)
{
    bool is_blocked;

    do
        is_blocked = false;
    while (resolve_one(&is_blocked));
    return !is_blocked;
}

void lvol_resolve_transits(void)
{
    if (!resolve_all())
        lvol_resolve_transits_soon();
}

static int run(struct job *job, void *context, struct error *error)
{
    int rc;

    while ((rc = job_lock(job)) == 0) {
        is_wanted = false;

        bool is_done = resolve_all();
        job_unlock(job);
        if (is_done || (rc = job_sleep(job, RETRY_NS)) < 0)
            break;
    }
    return rc;
}

static void finish(struct job *job, void *context, int rc)
{
    has_job = false;
    if (is_wanted)
        lvol_resolve_transits_soon();
}

/* At the limit of jobs, or while the daemon stops, it is left until a store is next opened. */
void lvol_resolve_transits_soon(void)
{
    static const struct job_ops ops = {"resolve", run, finish};
    struct error error;
    struct job *job;

    is_wanted = true;
    if (has_job || !(job = job_create(&ops, NULL, &error)))
        return;
    job_name_object(job, "volumes in transit");
    has_job = true;
    if (job_start(job, &error) < 0)
        has_job = false;
}

int lvol_publish_in_transit(struct lvol *lvol, struct error *error)
{
    const struct lvol_transit *transit = &lvol->record.transit;

    if (transit->state == LVOL_ARRIVING || transit->hidden)
        return 0;
    /* Nothing can be resolved in a store that cannot be written, and nothing can diverge. */
    if (lvol->store->salvaged)
        return twin_of(lvol) ? 0 : lvol_register(lvol, error);
    /* Between hosts it has a disk, which a VM may be connected to. */
    return !transit->remote || twin_of(lvol) ? 0
                                             : lvol_register(lvol, error) ?: lvol_hold(lvol, error);
}

/*
 * A volume that is being sent to another host, or is held until its migration is resolved. The two
 * daemons do not talk: `ringway migrate` takes each through the states of bdev/lvol/transit.h.
 *
 * A hold is a replica that has halted. So a migration whose link is cut while the volume is LEAVING
 * is in the same state as one whose daemon has restarted, and its replica outlives its job.
 */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "bdev/backends/nbd.h"
#include "bdev/core/private.h"
#include "bdev/jobs/replica.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/transit.h"

#define WATCH_NS (10 * NS_PER_MS)

struct migration {
    struct lvol_mover mover;
    struct lvol *lvol;
    struct lvol_transit transit;
    struct replica *replica;
    struct replica_pair *pair;
    struct bdev *window, *destination; /* while it has a job */
    bool is_ending;                    /* whoever has set this frees it */

    /* The job's thread shares these. */
    bool in_step, handed_over;
};

static void stop(struct lvol_mover *mover);

static struct migration *migration_of(const struct lvol *lvol)
{
    return lvol->mover && lvol->mover->stop == stop
               ? container_of(lvol->mover, struct migration, mover)
               : NULL;
}

static void disconnect(struct migration *migration)
{
    lvol_window_close(migration->window);
    if (migration->destination) {
        bdev_private_end(migration->destination);
        migration->destination->ops->destroy(migration->destination);
    }
    migration->window = migration->destination = NULL;
}

static void release(struct migration *migration)
{
    disconnect(migration);
    if (migration->replica)
        replica_free(migration->replica);
    store_relaxed(&migration->lvol->is_held, false);
    lvol_mover_remove(&migration->mover);
    free(migration);
}

static void end(struct migration *migration, const char *why, bool resumes)
{
    migration->is_ending = true;
    if (migration->mover.job)
        job_stop(migration->mover.job, why);
    if (resumes || replica_mode(migration->replica) == REPLICA_RELEASED)
        replica_release(migration->replica);
    else
        replica_refuse(migration->replica);
    replica_await_quiet(migration->replica);
    /* No request may reach the volume once the filter is off. */
    struct bdev *refusing =
        replica_mode(migration->replica) == REPLICA_REFUSING ? &migration->lvol->bdev : NULL;
    if (refusing)
        bdev_evict_users(refusing);
    release(migration);
    if (refusing)
        bdev_remove(refusing);
}

static void stop(struct lvol_mover *mover)
{
    end(container_of(mover, struct migration, mover), "its volume was closed or deleted", false);
}

static struct migration *migration_new(struct lvol *lvol)
{
    struct migration *migration = must_alloc(sizeof(*migration));

    *migration = (struct migration){{{lvol->store}, stop}, lvol};
    lvol_mover_add(&migration->mover);
    lvol->mover = &migration->mover;
    return migration;
}

int lvol_hold(struct lvol *lvol, struct error *error)
{
    struct migration *migration = migration_new(lvol);

    migration->transit = lvol->record.transit;
    migration->replica = replica_new_halted();
    store_relaxed(&lvol->is_held, true);

    int rc = replica_add(migration->replica, &lvol->bdev, NULL, &migration->pair, error);
    if (rc < 0)
        release(migration);
    return rc;
}

static int run(struct job *job, void *context, struct error *error)
{
    struct migration *migration = context;
    struct copy copy = {.job = job,
                        .source = migration->window,
                        .target = migration->destination,
                        .length = migration->window->size,
                        .target_is_blank = true};
    int rc = replica_copy(migration->pair, &copy, error);

    store_relaxed(&migration->in_step, rc == 0);
    while (rc == 0 && (rc = job_sleep(job, WATCH_NS)) == 0) {
        if (strcmp(bdev_nbd_state(migration->destination), "ready") != 0)
            replica_break(migration->replica, "the connection to the other host is lost");
        rc = replica_check(migration->replica, error);
        job_advance(job, 0); /* to stay in step is not to stall */
    }
    store_relaxed(&migration->in_step, false);
    replica_break(migration->replica, "its job has ended");
    replica_await_quiet(migration->replica);
    return load_acquire(&migration->handed_over) ? 0 : rc;
}

static void finish(struct job *job, void *context, int rc)
{
    struct migration *migration = context;

    migration->mover.job = NULL;
    disconnect(migration);
    if (replica_mode(migration->replica) != REPLICA_RELEASED)
        store_relaxed(&migration->lvol->is_held, true);
    else if (!migration->is_ending)
        release(migration);
}

static int connect_to(struct migration *migration, const struct nbd_options *destination,
                      struct error *error)
{
    const struct bdev *volume = &migration->lvol->bdev;
    struct nbd_options options = *destination;
    struct bdev *bdev;
    int rc;

    options.size = volume->size;
    options.block_size = volume->block_size;
    options.give_up_ms = REPLICA_TIMEOUT_MS;
    if ((rc = bdev_nbd_open(&options, &bdev, error)) < 0)
        return rc;
    if ((rc = bdev_private_begin(bdev, "the other host's copy", error)) < 0)
        bdev->ops->destroy(bdev);
    else
        migration->destination = bdev;
    return rc;
}

int lvol_send(struct lvol *lvol, const struct lvol_transit *transit,
              const struct nbd_options *destination, uint64_t rate, struct job **started,
              struct error *error)
{
    static const struct job_ops ops = {"migrate", run, finish};
    struct job *job;
    int rc;

    if (lvol->record.flags & LVOL_READ_ONLY)
        return fail(error, -EINVAL, "volume '%s' is read-only; export it and import it instead",
                    lvol->bdev.alias);
    if ((rc = lvol_check_sendable(lvol, error)) < 0 ||
        (rc = lvol_check_changeable(lvol->store, error)) < 0)
        return rc;

    struct migration *migration = migration_new(lvol);
    migration->transit = *transit;
    if (connect_to(migration, destination, error) < 0 ||
        !(migration->window = lvol_window_open(lvol, error)) ||
        !(migration->replica = replica_new(error))) {
        release(migration);
        return error->code;
    }
    if (replica_add(migration->replica, &lvol->bdev, migration->destination, &migration->pair,
                    error) == 0 &&
        (job = job_create(&ops, migration, error))) {
        job_name_object(job, lvol->bdev.alias);
        job_set_total(job, lvol->record.size);
        job_set_rate(job, rate);
        *started = migration->mover.job = job;
        if (job_start(job, error) == 0)
            return 0;
        migration->mover.job = NULL;
    }
    end(migration, NULL, true);
    return error->code;
}

const struct lvol_transit *lvol_sending(const struct lvol *lvol, bool *in_step)
{
    const struct migration *migration = migration_of(lvol);

    *in_step = migration && load_relaxed(&migration->in_step);
    return migration ? &migration->transit : NULL;
}

int lvol_leave(struct lvol *lvol, struct error *error)
{
    struct migration *migration = migration_of(lvol);
    int rc;

    if (!migration || !load_relaxed(&migration->in_step))
        return fail(error, -EINVAL, "the copy of volume '%s' is not in step", lvol->bdev.alias);
    if ((rc = replica_bind(migration->replica, error)) < 0)
        return rc;
    migration->transit.state = LVOL_LEAVING;
    rc = lvol_record_transit(lvol->store, &migration->mover, &migration->transit, error);
    /* The drive may say LEAVING now. That is decided by where the VM is, and it has not left. */
    if (rc < 0)
        end(migration, "its store has failed", true);
    return rc;
}

int lvol_give_away(struct lvol *lvol, struct error *error)
{
    struct migration *migration = migration_of(lvol);

    if (!migration)
        return fail(error, -EINVAL, "volume '%s' is not leaving", lvol->record.name);
    store_release(&migration->handed_over, true);
    replica_break(migration->replica, "it has been handed over");
    return lvol_advance(lvol->store, migration->transit.id, LVOL_HANDED_OVER, error);
}

int lvol_stay(struct lvol *lvol, struct error *error)
{
    const struct lvol_transit transit = lvol->record.transit;
    int rc = transit.state ? lvol_keep(lvol->store, transit.id, error) : 0;

    /* The job may have ended meanwhile. */
    if (rc == 0 && migration_of(lvol))
        end(migration_of(lvol), "its volume is to stay", true);
    return rc;
}

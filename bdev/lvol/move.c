/*
 * Moves volumes to another store of this daemon, while they are in use. What is switched together
 * is a batch: one volume, or for an evacuation a family of snapshots and clones.
 *
 * The job claims a store only for a commit, and the two together only for the switch. So a
 * destination that hangs during the copy holds up nothing of the source's.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "bdev/core/children.h"
#include "bdev/core/drain.h"
#include "bdev/jobs/replica.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/quota.h"
#include "bdev/lvol/transit.h"

#define CLAIM_RETRY_US 20000
#define DRAIN_NS (200 * NS_PER_MS)
#define DRAIN_TRIES 5 /* each twice as long as the last: 6.2 s in all */

/* One layer of a batch. */
struct part {
    struct lvol *source, *copy;
    struct part *parent;    /* NULL: the copy gets all the data */
    struct bdev *from, *to; /* windows */
    bool is_bdev;           /* the copy is registered, under a name of no meaning */
};

struct move {
    struct lvol_mover mover;
    struct lvol_store *from, *to;
    bool evacuates;
    char name[LVOL_NAME_BYTES]; /* of a single volume, in its new store */

    /* The batch. Parents come first. */
    uuid_t id;
    struct part *parts;
    unsigned count;
    struct replica *replica;
    uint64_t pause_start_ns;
    bool has_switched;
};

#define foreach_part(move, part)                                                                   \
    for (struct part * (part) = (move)->parts; (part) != (move)->parts + (move)->count; (part)++)

/* job_lock(), with claims on these stores. The second may be NULL. */
static int lock(struct move *move, struct lvol_store *one, struct lvol_store *other)
{
    struct error ignored;
    int rc;

    while (
        (rc = job_lock(move->mover.job)) == 0 &&
        (bdev_claim(one->base, &ignored) < 0 || (other && bdev_claim(other->base, &ignored) < 0))) {
        job_unlock(move->mover.job);
        if (job_cancelled(move->mover.job))
            return -ECANCELED;
        usleep(CLAIM_RETRY_US);
    }
    return rc;
}

static int unlock(struct move *move, int rc)
{
    job_unlock(move->mover.job);
    return rc;
}

static bool is_hidden(const struct lvol *lvol)
{
    return lvol->record.flags & LVOL_HIDDEN;
}

static bool is_frozen(const struct lvol *lvol)
{
    return lvol->record.flags & (LVOL_READ_ONLY | LVOL_HIDDEN);
}

/* A deleted layer with one child is being merged into that. Only a fork needs a copy of its own. */
static bool needs_copy(const struct lvol *lvol)
{
    return !is_hidden(lvol) || lvol->children > 1;
}

static const char *new_name(const struct move *move, const struct lvol *lvol)
{
    return move->evacuates ? lvol->record.name : move->name;
}

static int check_movable(const struct move *move, const struct lvol *lvol, struct error *error)
{
    const struct bdev_user *user;
    int rc;

    if (is_hidden(lvol))
        return 0;
    if (!lvol->registered)
        return fail_for(error, -EBUSY, "in_transit", "store", move->from->catalog.name,
                        "'%s/%s' is in a move that has not been resolved; bdev_lvol_get_transits "
                        "shows it",
                        move->from->catalog.name, lvol->record.name);
    if ((rc = lvol_check_still(lvol, error)) < 0 || (rc = lvol_check_sendable(lvol, error)) < 0 ||
        (rc = lvol_check_arrival(move->to, new_name(move, lvol), lvol->record.uuid, error)) < 0)
        return rc;
    if (bdev_is_on(move->to->base, &lvol->bdev))
        return fail(error, -EINVAL, "store '%s' is on volume '%s', and so cannot take it",
                    move->to->catalog.name, lvol->bdev.alias);
    TAILQ_FOREACH (user, &lvol->bdev.users, link)
        if (!user->replaced)
            return fail_for(error, -EBUSY, "in_use", "bdev", lvol->bdev.alias,
                            "volume '%s' is in use by %s, which cannot follow it; end that first",
                            lvol->bdev.alias, user->name);
    return 0;
}

/* The space that its copy needs, as far as that is known: all that it has been promised. */
static uint32_t clusters_needed(const struct move *move, const struct lvol *lvol)
{
    return lvol_record_keeps_space(&lvol->record) ? lvol_clusters_for(move->to, lvol->record.size)
                                                  : 0;
}

static void begin_batch(struct move *move, unsigned most)
{
    uuid_generate_random(move->id);
    move->has_switched = false;
    move->parts = must_alloc(most * sizeof(*move->parts));
}

static void add_part(struct move *move, struct lvol *lvol, struct part *parent)
{
    move->parts[move->count++] = (struct part){lvol, .parent = parent};
    lvol->mover = &move->mover;
}

/* The part of its nearest ancestor that has one, or NULL. */
static struct part *part_above(const struct move *move, const struct lvol *lvol)
{
    do
        lvol = lvol->parent;
    while (lvol && lvol->mover != &move->mover);
    foreach_part (move, part)
        if (lvol && part->source == lvol)
            return part;
    return NULL;
}

/* Makes the oldest family the batch. That is empty when the store is. */
static int choose_family(struct move *move, struct error *error)
{
    struct lvol_store *store = move->from;
    int rc;

    /* No deleted layer is then without children, so a fork stays one. */
    if ((rc = lvol_begin(store, error)) < 0 || (rc = lvol_end_and_merge(store, error)) < 0)
        return rc;
    begin_batch(move, store->catalog.record_count + 1);
    lvol_foreach (store, lvol) {
        struct part *parent = part_above(move, lvol);

        if (!needs_copy(lvol) || (move->count && !parent))
            continue;
        if ((rc = check_movable(move, lvol, error)) < 0)
            return rc;
        add_part(move, lvol, parent);
    }
    return 0;
}

static int make_copy(struct move *move, struct part *part, struct error *error)
{
    const struct lvol *source = part->source;
    const struct lvol_record *record = &source->record;
    struct lvol_options options = {.name = new_name(move, source),
                                   .size = record->size,
                                   .flags = is_frozen(source) ? 0 : record->flags & LVOL_THICK,
                                   .clear = record->clear,
                                   .parent = part->parent ? part->parent->copy : NULL,
                                   .block_size = lvol_block_size(move->from, record),
                                   .created = record->created,
                                   .transit = {LVOL_ARRIVING, .hidden = is_hidden(source)},
                                   .labels = record->labels,
                                   .ends_read_only = is_frozen(source)};
    char name[UUID_STR_LEN];
    struct lvol *copy;

    options.encryption = record->encryption;
    uuid_copy(options.uuid, record->uuid);
    uuid_copy(options.image_id, record->image_id);
    uuid_copy(options.taken_of, record->taken_of);
    uuid_copy(options.transit.id, move->id);
    uuid_copy(options.transit.peer, move->from->super.uuid);
    if (is_hidden(source)) {
        uuid_generate_random(options.uuid);
        uuid_unparse_lower(options.uuid, name);
        options.name = name;
    }

    int rc = lvol_check_arrival(move->to, options.name, options.uuid, error);
    if (rc < 0 || (rc = lvol_create(move->to, &options, &copy, error)) < 0)
        return rc;
    part->copy = copy;
    part->copy->mover = &move->mover;
    if (!(part->from = lvol_window_open(part->source, error)) ||
        !(part->to = lvol_window_open(part->copy, error)))
        return error->code;
    return 0;
}

static int freeze_copy(const struct part *part, struct error *error)
{
    struct lvol *copy = part->copy;
    int rc;

    if ((rc = lvol_set_read_only(copy, error)) < 0 || (rc = lvol_begin(copy->store, error)) < 0)
        return rc;
    /* The commit of ARRIVED takes these along. */
    copy->record.flags |= part->source->record.flags & (LVOL_SNAPSHOT | LVOL_THICK);
    return lvol_end(copy->store, 0, error);
}

static int copy_part(struct move *move, struct part *part, struct error *error)
{
    struct replica_pair *pair;
    int rc;

    if ((rc = lock(move, move->to, NULL)) < 0 ||
        (rc = unlock(move, make_copy(move, part, error))) < 0)
        return rc;

    struct copy copy = {.job = move->mover.job,
                        .source = part->from,
                        .target = part->to,
                        .length = part->from->size,
                        .since = part->parent ? part->parent->from : NULL,
                        .target_is_blank = !part->parent};
    if (!is_frozen(part->source))
        return lock(move, move->from, NULL)
                   ?: unlock(move,
                             replica_add(move->replica, &part->source->bdev, part->to, &pair, error))
                   ?: replica_copy(pair, &copy, error);
    if ((rc = copy_run(&copy, error)) < 0 || (rc = lock(move, move->to, NULL)) < 0)
        return rc;
    return unlock(move, freeze_copy(part, error));
}

/* All that can fail before the switch, except its commit. */
static int prepare_switch(struct move *move, struct error *error)
{
    char name[UUID_STR_LEN];
    uuid_t uuid;
    int rc;

    foreach_part (move, part) {
        struct bdev *bdev = &part->copy->bdev;

        if (is_hidden(part->source))
            continue;
        uuid_generate_random(uuid);
        uuid_unparse_lower(uuid, name);
        lvol_set_alias(part->copy);
        if ((rc = lvol_check_sendable(part->source, error)) < 0 ||
            (rc = lvol_describe(part->copy, bdev, error)) < 0 ||
            (rc = bdev_register(bdev, name, uuid, error)) < 0)
            return rc;
        part->is_bdev = true;
        if ((rc = bdev_check_replace(&part->source->bdev, bdev, error)) < 0)
            return rc;
    }
    return replica_bind(move->replica, error);
}

/*
 * The source's drive may say HANDED_OVER, and the source is to go on all the same. Before it takes
 * a write alone, one of the two records must be gone for good.
 */
static void retreat(struct move *move)
{
    struct error error;

    replica_break(move->replica, "the move is being undone");
    if (lvol_keep(move->from, move->id, &error) == 0 ||
        lvol_advance(move->to, move->id, LVOL_ARRIVING, &error) == 0)
        return;
    log_error("neither store '%s' nor store '%s' can record where their volumes are, so those "
              "fail until both stores are opened again",
              move->from->catalog.name, move->to->catalog.name);
    replica_refuse(move->replica);
}

/* Whether a drain that has timed out is worth another try. */
static int check_drainable(struct move *move, struct error *error)
{
    int rc = replica_check(move->replica, error);

    foreach_part (move, part)
        if (rc == 0 && part->is_bdev)
            rc = lvol_check_sendable(part->source, error);
    return rc;
}

/*
 * Drains all sources together, as there is no retreat once one has been replaced. Both sides stay
 * in step meanwhile, so a drain that takes long is given up and repeated.
 */
static int drain_sources(struct move *move, struct error *error)
{
    struct bdev **sources = must_alloc(move->count * sizeof(struct bdev *));
    unsigned count = 0;
    int rc;

    foreach_part (move, part)
        if (part->is_bdev)
            sources[count++] = &part->source->bdev;
    for (unsigned tries = 0;;) {
        move->pause_start_ns = clock_ns();
        if ((rc = bdev_drain_all(sources, count, DRAIN_NS << tries, error)) == 0 ||
            ++tries == DRAIN_TRIES || (rc = check_drainable(move, error)) < 0)
            break;
        log_info("the switch of a move is put off: %s", error->text);
    }
    /* The requests that a halted replica held may have been cut off. */
    if (rc == 0 && (rc = replica_check(move->replica, error)) < 0)
        while (count)
            bdev_resume(sources[--count]);
    free(sources);
    return rc;
}

/* On success the sources are drained, and the copies have all that those have acknowledged. */
static int hand_over(struct move *move, struct error *error)
{
    struct lvol_transit transit = {LVOL_HANDED_OVER};
    int rc;

    uuid_copy(transit.id, move->id);
    uuid_copy(transit.peer, move->to->super.uuid);
    if ((rc = lvol_record_transit(move->from, &move->mover, &transit, error)) < 0 ||
        (rc = replica_check(move->replica, error)) < 0 || (rc = drain_sources(move, error)) < 0)
        retreat(move);
    return rc;
}

static void replace(struct move *move, struct part *part)
{
    struct bdev *old = &part->source->bdev, *new = &part->copy->bdev;

    bdev_exchange_names(old, new);
    bdev_replace(old, new);
    part->is_bdev = false;
    part->copy->registered = true;
    log_info("'%s' is now '%s', after a pause of %.1f ms", old->alias, new->alias,
             (double)(clock_ns() - move->pause_start_ns) / NS_PER_MS);
}

/* With the control lock. */
static void end_batch(struct move *move)
{
    if (move->replica)
        replica_free(move->replica);
    foreach_part (move, part) {
        lvol_window_close(part->from);
        lvol_window_close(part->to);
        part->source->mover = NULL;
        if (part->copy)
            part->copy->mover = NULL;
    }
    free(move->parts);
    move->parts = NULL;
    move->replica = NULL;
    move->count = 0;
}

static void remove_sources(struct move *move)
{
    foreach_part (move, part)
        if (part->source->registered)
            bdev_evict_users(&part->source->bdev);
    replica_release(move->replica);
    replica_await_quiet(move->replica);
    replica_free(move->replica);
    move->replica = NULL;
    foreach_part (move, part)
        if (part->source->registered)
            bdev_remove(&part->source->bdev);
}

/* With claims on both stores. */
static int switch_over(struct move *move, struct error *error)
{
    int rc = prepare_switch(move, error) ?: hand_over(move, error);

    if (rc == 0) {
        move->has_switched = true;
        foreach_part (move, part)
            if (part->is_bdev)
                replace(move, part);
        remove_sources(move);
        end_batch(move);
        return lvol_keep(move->to, move->id, error);
    }
    if (replica_mode(move->replica) != REPLICA_REFUSING)
        replica_release(move->replica);
    foreach_part (move, part)
        if (part->is_bdev)
            bdev_remove(&part->copy->bdev);
    if (replica_mode(move->replica) == REPLICA_REFUSING)
        remove_sources(move);
    return rc;
}

static int copy_and_switch(struct move *move, struct error *error)
{
    int rc;

    if (!(move->replica = replica_new(error)))
        return error->code;
    foreach_part (move, part)
        if ((rc = copy_part(move, part, error)) < 0)
            return rc;
    if ((rc = replica_check(move->replica, error)) < 0 || (rc = lock(move, move->to, NULL)) < 0 ||
        (rc = unlock(move, lvol_advance(move->to, move->id, LVOL_ARRIVED, error))) < 0)
        return rc;
    if (job_cancelled(move->mover.job))
        return -ECANCELED;
    return lock(move, move->from, move->to) ?: unlock(move, switch_over(move, error));
}

static int move_batch(struct move *move, struct error *error)
{
    int rc = copy_and_switch(move, error);

    if (move->replica) {
        replica_break(move->replica, "the move has ended");
        replica_await_quiet(move->replica);
    }
    /* The saved state names the new store by now, so the old copy can go. Or else the new one. */
    struct lvol_store *unused = move->has_switched ? move->from : move->to;
    if ((rc == 0 || !move->has_switched) && lock(move, unused, NULL) == 0) {
        end_batch(move);
        unlock(move, lvol_discard(unused, move->id, &(struct error){0}));
    }
    return rc;
}

static int run(struct job *job, void *context, struct error *error)
{
    struct move *move = context;
    int rc;

    if (!move->evacuates)
        return move_batch(move, error);
    while ((rc = lock(move, move->from, NULL)) == 0 &&
           (rc = unlock(move, choose_family(move, error))) == 0 && move->count &&
           (rc = move_batch(move, error)) == 0)
        ;
    /* These come last, since a quota that is used up would stop the copies. */
    return rc ?: lock(move, move->from, move->to) ?: unlock(move, lvol_copy_quotas(move->to, move->from, error));
}

static void release(struct move *move)
{
    end_batch(move);
    lvol_mover_remove(&move->mover);
    free(move);
}

static void finish(struct job *job, void *context, int rc)
{
    struct move *move = context;
    bool has_remains = false;

    for (size_t i = 0; i < ARRAY_SIZE(move->mover.stores); i++)
        lvol_foreach (move->mover.stores[i], lvol)
            has_remains |= lvol_is_of_move(lvol, move->id);
    release(move);
    if (has_remains)
        lvol_resolve_transits_soon();
}

static void stop(struct lvol_mover *mover)
{
    job_stop(mover->job, "one of its stores was closed");
}

static struct move *move_new(struct lvol_store *from, struct lvol_store *to, struct error *error)
{
    if (from == to) {
        error_format(error, -EINVAL, "store '%s' is both the source and the destination",
                     to->catalog.name);
        return NULL;
    }
    /* Each has to record the move. */
    if (lvol_check_changeable(from, error) < 0 || lvol_check_changeable(to, error) < 0)
        return NULL;

    struct move *move = must_alloc(sizeof(*move));
    *move = (struct move){{{from, to}, stop}, from, to};
    return move;
}

static int start(struct move *move, const char *what, uint64_t bytes, uint64_t rate,
                 struct job **started, struct error *error)
{
    static const struct job_ops moving = {"move", run, finish};
    static const struct job_ops evacuating = {"evacuate", run, finish};
    struct job *job = job_create(move->evacuates ? &evacuating : &moving, move, error);

    lvol_mover_add(&move->mover);
    if (job) {
        job_name_object(job, what);
        job_name_object(job, move->to->catalog.name);
        job_set_total(job, bytes);
        job_set_rate(job, rate);
        *started = move->mover.job = job;
        if (job_start(job, error) == 0)
            return 0;
    }
    release(move);
    return error->code;
}

int lvol_move(struct lvol *lvol, struct lvol_store *to, const char *name, uint64_t rate,
              struct job **started, struct error *error)
{
    struct move *move;
    int rc;

    if (lvol->children)
        return fail(error, -EBUSY,
                    "snapshot '%s' has clones, which read from it; evacuate its store to move them "
                    "all together",
                    lvol->bdev.alias);
    if ((rc = lvol_check_name("volume", name, error)) < 0)
        return rc;
    if (!(move = move_new(lvol->store, to, error)))
        return error->code;
    snprintf(move->name, sizeof(move->name), "%s", name);
    if ((rc = check_movable(move, lvol, error)) < 0 ||
        (rc = lvol_check_space(to, clusters_needed(move, lvol), error)) < 0 ||
        (rc = lvol_check_quota(to, &lvol->record.labels, clusters_needed(move, lvol), error)) < 0) {
        free(move);
        return rc;
    }
    begin_batch(move, 1);
    add_part(move, lvol, NULL);
    return start(move, lvol->bdev.alias, lvol->record.size, rate, started, error);
}

int lvol_evacuate(struct lvol_store *from, struct lvol_store *to, uint64_t rate,
                  struct job **started, struct error *error)
{
    struct move *move = move_new(from, to, error);
    uint64_t bytes = 0, clusters = 0;
    int rc = 0;

    if (!move)
        return error->code;
    move->evacuates = true;
    lvol_foreach (from, lvol) {
        rc = rc ?: check_movable(move, lvol, error);
        bytes += needs_copy(lvol) ? lvol->record.size : 0;
        clusters += clusters_needed(move, lvol);
    }
    if (rc < 0 || (rc = lvol_check_space(to, clusters, error)) < 0) {
        free(move);
        return rc;
    }
    return start(move, from->catalog.name, bytes, rate, started, error);
}

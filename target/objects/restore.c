#include "target/objects/restore.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/events.h"
#include "base/log.h"
#include "bdev/backends/file/backing.h"
#include "bdev/lvol/transit.h"
#include "target/methods/examine.h"
#include "target/methods/kinds.h"
#include "target/objects/failure.h"
#include "target/objects/sync.h"
#include "target/rpc/task.h"

#define STALL_MIN_NS (2 * NS_PER_MS)
/* Finding a store damaged can mean reading all its tables. Other calls get the rest of the time. */
#define REST_PER_EFFORT 20
#define REST_MAX_NS (60 * NS_PER_S)

__thread bool restoring_state;

struct restoring restoring;

static uint64_t pass_count, successes;

void objects_foresee(const char *method, json_t *params)
{
    const struct record_kind *kind = kind_opened_by(method, params);

    if (kind && kind->bdev_key)
        record_add(kind, params, RECORD_FORESEEN);
}

bool missing_has_spec(const json_t *spec)
{
    const struct record *record;

    TAILQ_FOREACH (record, &awaited[ROLE_PROVIDER], awaited_link)
        if (record->spec == spec)
            return true;
    return false;
}

/* A busy backing is most likely held by the last daemon's I/O. A cluster or a key comes back. */
static bool is_delayed(const struct record *record)
{
    int code = record->failure.code;

    return record->opening || code == 0 || code == -EINPROGRESS ||
           (record->kind->role == ROLE_PROVIDER && (code == -EBUSY || code == -ETIMEDOUT)) ||
           error_is(&record->failure, "busy") || error_is(&record->failure, "key_missing") ||
           error_is(&record->failure, "key_exposed") || error_is(&record->failure, "key_wrong");
}

static bool is_any_delayed(void)
{
    const struct record *record;

    missing_foreach (record)
        if (record->kind->role <= ROLE_SALVAGE && is_delayed(record))
            return true;
    return false;
}

/* Without a socket a guest waits, where a SCSI controller that lacks a LUN would fail requests. */
static int check_luns(const struct record *socket, struct error *error)
{
    const struct record *lun;

    TAILQ_FOREACH (lun, &socket->subject->records, subject_link) {
        if (lun->kind->role != ROLE_LUN || lun->status != RECORD_MISSING)
            continue;

        const struct record *cause = record_cause(lun);
        /* It may have missed its bdev by a moment. And an old state does not name its store. */
        if (restoring.is_due || (cause ? is_delayed(cause) : is_delayed(lun) || is_any_delayed()))
            return fail_for(error, -EBUSY, "waiting", "controller", record_name(socket),
                            "a LUN may be waiting for a backing that is still held or away");
    }
    return 0;
}

/* What can be told without a try. */
static int check_ready(const struct record *record, struct error *error)
{
    const struct record *provider = record_providing(record_bdev(record));
    const char *bdev_name = record_bdev(record);
    enum role role = record->kind->role;

    if (role == ROLE_SOCKET)
        return check_luns(record, error);
    if (role == ROLE_COALESCING) {
        const struct record *blk =
            record_with_role(SUBJECT_CONTROLLER, record_name(record), ROLE_BLK);

        if (blk && blk->status == RECORD_MISSING)
            return fail(error, -ENODEV, "controller '%.140s' is missing", record_name(record));
    }
    if (!record->kind->bdev_key)
        return 0;
    /* A split of a bdev that is not there waits for it by itself. */
    if (!bdev_find(bdev_name, NULL) && role == ROLE_SPLIT && !record->store[0])
        return 0;
    if (!bdev_find(bdev_name, NULL) || (provider && provider->status == RECORD_MISSING))
        return fail_for(error, -ENODEV, "not_found", "bdev", bdev_name,
                        "there is no bdev '%.140s'; bdev_get_bdevs lists them", bdev_name);
    if (role == ROLE_STORE && record_with_role(SUBJECT_BDEV, bdev_name, ROLE_SALVAGE))
        return fail_for(error, -EBUSY, "store_salvaged", "store",
                        spec_text(record->spec, "lvs_name"),
                        "it is open for salvage; bdev_lvol_close_lvstore closes it");
    return 0;
}

/* A limit or a split is left over if its volume was deleted just before a crash, or its store. */
static bool is_left_over(const struct record *record)
{
    const struct record *store = record_of_store(record->store);
    enum role role = record->kind->role;

    if ((role != ROLE_LIMIT && role != ROLE_SPLIT) || !record->store[0] ||
        bdev_find(record_bdev(record), NULL) || record_providing(record_bdev(record)))
        return false;
    /* Its volume may be in a store that is not open yet. */
    uuid_t uuid;
    if (uuid_parse(record_bdev(record), uuid) == 0 && lvol_find_in_transit(uuid))
        return false;
    /* A salvage may lack a volume that the repaired store has. One that is closing lacks all. */
    return store && store->kind->role == ROLE_STORE && store->status == RECORD_OPEN &&
           !control_is_claimed("store", spec_text(store->spec, "lvs_name"));
}

static int open_object(const struct record *record, struct error *error)
{
    const struct record_kind *kind = record->kind;
    int rc;

    if (kind->role == ROLE_CLOSED)
        return keep_store_closed(record->spec, error);
    if (kind->subject == SUBJECT_CONTROLLER &&
        (rc = objects_claim_controller(record_name(record), error)) < 0)
        return rc;
    if (kind->role == ROLE_BLK && vhost_controller_find(record_name(record), error))
        return reattach_blk(record_name(record), record_bdev(record), error);

    json_t *result = rpc_call(kind->open, record->spec, error);
    json_decref(result);
    return result ? 0 : error->code;
}

/* In a task. */
static void try_to_open(struct record *record)
{
    bool was_told = record->failure.code && !record_is_dormant(record);
    uint64_t start = clock_ns();
    struct error error;

    record->opening = restoring_state = true;
    int rc = open_object(record, &error);
    record->opening = restoring_state = false;

    if (rc < 0) {
        record_note_failure(record, &error);
        if (record->kind->role == ROLE_STORE && rc == -EUCLEAN)
            record->rest_until_ns =
                clock_ns() + MIN((clock_ns() - start) * REST_PER_EFFORT, REST_MAX_NS);
    } else {
        if (was_told) {
            log_info("'%s' is back: %s", record_name(record), record->kind->name);
            events_post("status", subject_names[record->kind->subject], record_name(record), "ok");
        }
        record_set_status(record, RECORD_OPEN);
        successes++;
        restoring.is_due = true;
    }
    objects_sync(false);
}

static void run_try(void *argument)
{
    backing_lock_timeout_ns =
        restoring.locks_deadline_ns - MIN(restoring.locks_deadline_ns, clock_ns());
    try_to_open(argument);
    objects_keep_changes();
    restoring.tries_under_way--;
}

/*
 * The oldest of these roles that has not had its turn. The lists change whenever the lock is given
 * up, so there is no place to keep in them: one that has had its turn goes to the end of its own.
 */
static struct record *next_to_try(enum role first, enum role last)
{
    struct record *oldest = NULL;

    for (enum role role = first; role <= last; role++) {
        struct record *record = TAILQ_FIRST(&awaited[role]);

        if (record && record->tried_in_pass != pass_count && (!oldest || record->age < oldest->age))
            oldest = record;
    }
    if (oldest) {
        oldest->tried_in_pass = pass_count;
        TAILQ_REMOVE(&awaited[oldest->kind->role], oldest, awaited_link);
        TAILQ_INSERT_TAIL(&awaited[oldest->kind->role], oldest, awaited_link);
    }
    return oldest;
}

static void take_turn(struct record *record, uint64_t *stall_ns)
{
    struct error error;

    if (record->status != RECORD_MISSING || record->opening)
        return;
    if (is_left_over(record)) {
        log_info("the %s of '%s' is dropped, since that volume is gone", record->kind->name,
                 record_bdev(record));
        objects_drop(record);
        objects_keep_changes();
        return;
    }
    if (clock_ns() < record->rest_until_ns)
        return;
    if (check_ready(record, &error) < 0) {
        record_note_failure(record, &error);
        return;
    }
    record->opening = true;
    restoring.tries_under_way++;

    int rc = task_run("the saved state", run_try, record, *stall_ns, &error);
    if (rc == -ETIMEDOUT) {
        *stall_ns = MAX(*stall_ns / 2, STALL_MIN_NS);
    } else if (rc < 0) {
        record->opening = false;
        restoring.tries_under_way--;
        record_note_failure(record, &error);
    }
}

bool restore_pass(void)
{
    uint64_t before = successes, stall_ns = RESTORE_STALL_NS;
    struct record *record;

    pass_count++;
    /* Storage can be stacked in any order, and so is opened in the order that it was made. */
    for (enum role first = 0, last; first < ROLES; first = last + 1) {
        last = first == ROLE_PROVIDER ? ROLE_CLOSED : first;
        while ((record = next_to_try(first, last)))
            take_turn(record, &stall_ns);
    }
    control_note_change();
    return successes != before;
}

void restore_soon(void)
{
    restoring.is_due = true;
    control_note_change();
}

static struct record *next_on_volumes(enum role role, uint64_t round)
{
    struct record *record;
    struct error error;

    TAILQ_FOREACH (record, &awaited[role], awaited_link)
        if (record->status == RECORD_MISSING && !record->opening && record->store[0] &&
            record->seen_in_sync != round && check_ready(record, &error) == 0)
            break;
    return record;
}

void restore_after_change(void)
{
    static const enum role roles[] = {ROLE_SPLIT, ROLE_LIMIT};
    static uint64_t rounds = UINT64_MAX; /* down, so as never to meet the count of syncs */
    uint64_t round = rounds--;
    struct record *record;

    /* Neither of these waits for a device. */
    for (size_t i = 0; i < ARRAY_SIZE(roles); i++)
        while ((record = next_on_volumes(roles[i], round))) {
            record->seen_in_sync = round;
            try_to_open(record);
        }
}

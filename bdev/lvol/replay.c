/* Finds out which of the log's intents came true. It reads only: the first change saves them. */
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/internal.h"
#include "bdev/lvol/memory_log.h"

/* How many of the newest notes, and how many of the others, are checked before all are believed. */
#define SAMPLE_NOTES 16

struct lvol_replay {
    struct lvol_store *store;
    struct lvol_findings *findings;
    int (*apply)(void *context, struct lvol *lvol, const struct lvol_intent *intent);
    void *context;
    struct lvol_log_pointer pointer;
    uint32_t count, applied;
    struct lvol_intent intents[]; /* those that count only if they have their hash */
};

static uint64_t bytes_of(const struct lvol_store *store, const struct lvol_intent *intent)
{
    return (uint64_t)lvol_parts_count(&intent->parts) << store->part_shift;
}

/* Most are in the tables already. None can be at odds with them, unless there is damage. */
static bool is_news(const struct lvol_store *store, const struct lvol_intent *intent)
{
    const struct lvol *lvol = lvol_layer_find(store, intent->layer);
    struct lvol_parts all = lvol_all_parts(store);

    if (!lvol || lvol_offset_of(store, intent->index) >= lvol->record.size ||
        lvol_parts_is_empty(intent->parts) || bytes_of(store, intent) > LVOL_INTENT_BYTES_MAX ||
        !lvol_parts_is_empty(lvol_parts_without(intent->parts, &all)))
        return false;

    uint32_t entry = lvol_map_get(&lvol->map, intent->index);
    if (entry == LVOL_HOLE)
        return lvol_bits_has(&store->free, intent->cluster);
    return entry & LVOL_PARTIAL && lvol_cluster_of(store, entry) == intent->cluster &&
           !lvol_parts_is_empty(
               lvol_parts_without(intent->parts, &lvol_slot_of(store, entry)->bits));
}

static bool collect(void *context, uint32_t number, struct lvol_sector *sector)
{
    static const char erased[LVOL_SECTOR];
    struct lvol_replay *replay = context;
    struct lvol_store *store = replay->store;

    if (sector && memcmp((char *)sector, erased, sizeof(erased)) == 0)
        return true;
    store->log_sectors_used = number + 1;
    if (!sector || !lvol_sector_is_whole(sector, store->super.uuid, LVOL_LOG, number)) {
        replay->findings->log_damaged = true;
        if (!sector) {
            lvol_note_damage(replay->findings, "sector %u of the log is unreadable", number);
            replay->findings->unreadable = true;
        }
        if (!sector || !lvol_sector_correct(sector, store->super.uuid, LVOL_LOG, number))
            return true;
    }
    if (sector->pointer.origin)
        replay->pointer = sector->pointer;
    for (unsigned i = 0; i < LVOL_SECTOR_INTENTS; i++)
        if (is_news(store, &sector->intents[i]))
            replay->intents[replay->count++] = sector->intents[i];
    return true;
}

/* For as many intents as fit into the buffer, where their parts lie one after another. */
static int transfer_parts(struct lvol_store *store, enum bdev_op op,
                          const struct lvol_intent *intents, uint32_t *count)
{
    struct lvol_batch batch = {store->base};
    unsigned shift = store->part_shift;
    uint32_t used = 0, i = 0;

    for (; i < *count && used + bytes_of(store, &intents[i]) <= LVOL_BUFFER_BYTES; i++)
        lvol_parts_foreach_run (&intents[i].parts, first, end) {
            lvol_batch_add(&batch, op, lvol_offset_of(store, intents[i].cluster) + (first << shift),
                           (end - first) << shift, store->buffer + used);
            used += (end - first) << shift;
        }
    *count = i;
    return lvol_batch_wait(&batch);
}

static bool has_hash(const struct lvol_store *store, const struct lvol_intent *intent,
                     const char *data)
{
    return lvol_hash_parts(0, data, bytes_of(store, intent), store->part_shift) == intent->hash;
}

static void note_unreadable(struct lvol_replay *replay, const struct lvol_intent *intent)
{
    lvol_note_damage(replay->findings, "cluster %u, which was written last, is unreadable",
                     intent->cluster);
    replay->findings->unreadable = true;
    lvol_layer_find(replay->store, intent->layer)->record.flags |= LVOL_DAMAGED;
    replay->store->catalog_is_behind = true;
}

static int apply(struct lvol_replay *replay, const struct lvol_intent *intent)
{
    return replay->apply(replay->context, lvol_layer_find(replay->store, intent->layer), intent);
}

static int apply_checked(struct lvol_replay *replay)
{
    struct lvol_store *store = replay->store;
    uint32_t left = 0;
    bool one_by_one = false;
    int rc = 0;

    for (uint32_t i = 0; i < replay->count; i++)
        if (is_news(store, &replay->intents[i]))
            replay->intents[left++] = replay->intents[i];
    for (const struct lvol_intent *intent = replay->intents, *end = intent + left;
         rc == 0 && intent < end;) {
        uint32_t count = one_by_one ? 1 : end - intent;
        const char *data = store->buffer;

        if (transfer_parts(store, BDEV_READ, intent, &count) < 0) {
            if (one_by_one)
                note_unreadable(replay, intent++);
            one_by_one = true;
            continue;
        }
        for (; rc == 0 && count--; data += bytes_of(store, intent++))
            if (has_hash(store, intent, data) && is_news(store, intent)) {
                rc = apply(replay, intent);
                replay->intents[replay->applied++] = *intent;
            }
    }
    return rc;
}

/* Reads as many as fit into the buffer, and sets `count` to that. */
static bool have_hashes(struct lvol_store *store, const struct lvol_intent *intents,
                        uint32_t *count)
{
    const char *data = store->buffer;

    if (transfer_parts(store, BDEV_READ, intents, count) < 0)
        return false;
    for (uint32_t i = 0; i < *count; data += bytes_of(store, &intents[i++]))
        if (!has_hash(store, &intents[i], data))
            return false;
    return true;
}

/*
 * A drive that has lost its cache without failing a flush, or an older copy in its place, lacks the
 * last writes above all. `notes` are the newest first.
 */
static bool drive_has_sample(struct lvol_store *store, const struct lvol_note *notes,
                             uint32_t note_count)
{
    struct lvol_intent sample[2 * SAMPLE_NOTES];
    uint32_t count = 0;

    for (uint32_t i = 0; i < note_count && count < ARRAY_SIZE(sample); i++)
        if (!(notes[i].position & LVOL_NOTE_REWRITTEN)) {
            sample[count++] = notes[i].intent;
            i += count < SAMPLE_NOTES ? 0 : note_count / (SAMPLE_NOTES + 1);
        }
    for (uint32_t done = 0, some; done < count; done += some) {
        some = count - done;
        if (!have_hashes(store, &sample[done], &some))
            return false;
    }
    return true;
}

static int newer_first(const void *one, const void *other)
{
    uint64_t a = ((const struct lvol_note *)one)->position & ~LVOL_NOTE_REWRITTEN;
    uint64_t b = ((const struct lvol_note *)other)->position & ~LVOL_NOTE_REWRITTEN;

    return (a < b) - (a > b);
}

static bool is_missing(const struct lvol_replay *replay, const struct lvol_note *note)
{
    return (note->position & ~LVOL_NOTE_REWRITTEN) >= replay->pointer.origin &&
           is_news(replay->store, &note->intent);
}

/* Their guests may still be running, and would never learn of the loss. A partial copy has none. */
static void report_lost_notes(struct lvol_replay *replay, const struct lvol_memory_log *log)
{
    uint32_t lost = 0;

    for (uint32_t i = 0; i < log->capacity; i++)
        lost += is_missing(replay, &log->notes[i]) &&
                lvol_layer_find(replay->store, log->notes[i].intent.layer)->record.transit.state !=
                    LVOL_ARRIVING;
    if (!lost)
        return;
    lvol_note_damage(replay->findings,
                     "its drive may have lost %u writes that were not flushed; "
                     "stop the guests that made them",
                     lost);
    replay->findings->unreadable = true;
}

/* Applies the notes if the drive can be believed to have them, or else leaves them to their hash.
 */
static int replay_notes(struct lvol_replay *replay, const struct lvol_memory_log *log)
{
    struct lvol_store *store = replay->store;
    struct lvol_note *notes = calloc(log->capacity + 1, sizeof(*notes));
    uint32_t count = 0;
    int rc = 0;

    if (!notes)
        return -ENOMEM;
    for (uint32_t i = 0; i < log->capacity; i++) {
        notes[count] = log->notes[i];
        count += is_missing(replay, &notes[count]);
    }
    qsort(notes, count, sizeof(*notes), newer_first);

    bool believed = !count || (!log->is_in_doubt && drive_has_sample(store, notes, count));
    for (uint32_t i = 0; rc == 0 && i < count; i++) {
        const struct lvol_intent *intent = &notes[i].intent;

        /* Their guest's next flush must wait for the first change, which saves them. */
        lvol_layer_find(store, intent->layer)->noted_until = !store->read_only;
        if (!believed)
            replay->intents[replay->count++] = *intent;
        else if (is_news(store, intent))
            rc = apply(replay, intent);
    }
    free(notes);
    return rc;
}

static int follow_pointer(struct lvol_replay *replay)
{
    struct lvol_store *store = replay->store;
    struct lvol_memory_log *log;

    if (!replay->pointer.origin || store->is_copy || lvol_store_with_uuid(store->super.uuid) ||
        !lvol_pointer_is_current(&replay->pointer))
        return 0;
    if (!(log = lvol_memory_log_find(store->super.uuid, &replay->pointer))) {
        lvol_note_damage(
            replay->findings,
            "its newest unflushed writes were noted in a daemon's socket folder, and are "
            "not in this one's (or it was copied while in use)");
        replay->findings->unreadable = true;
        return 0;
    }
    /* With another origin, this is an old copy of the store whose notes they are. */
    if (log->pointer.origin != replay->pointer.origin) {
        lvol_memory_log_close(store->super.uuid, log, false);
        return 0;
    }
    store->found_notes = log;
    replay->findings->has_notes = true;
    return replay_notes(replay, log);
}

int lvol_replay(struct lvol_store *store, struct lvol_findings *findings,
                int (*on_intent)(void *context, struct lvol *lvol,
                                 const struct lvol_intent *intent),
                void *context)
{
    struct lvol_replay *replay =
        malloc(sizeof(*replay) + (LVOL_INTENTS_MAX + LVOL_NOTES_MAX) * sizeof(*replay->intents));

    if (!replay)
        return -ENOMEM;
    *replay = (struct lvol_replay){store, findings, on_intent, context};
    lvol_scan(store, LVOL_LOG, 0, lvol_area_sectors(store, LVOL_LOG), collect, replay);

    int rc = follow_pointer(replay) ?: apply_checked(replay);
    if (rc == 0 && store->found_notes)
        report_lost_notes(replay, store->found_notes);
    if (replay->applied)
        store->replayed = replay;
    else
        free(replay);
    return rc;
}

int lvol_rewrite_replayed(struct lvol_store *store)
{
    const struct lvol_replay *replay = store->replayed;
    int rc = 0;

    if (!replay)
        return 0;
    for (uint32_t done = 0, count; rc == 0 && done < replay->applied; done += count) {
        const struct lvol_intent *intents = &replay->intents[done];

        count = replay->applied - done;
        rc = have_hashes(store, intents, &count)
                 ? transfer_parts(store, BDEV_WRITE, intents, &count)
                 : -EIO;
    }
    return rc ?: lvol_flush(store, LVOL_FLUSH_DATA);
}

void lvol_forget_replayed(struct lvol_store *store, bool is_erased)
{
    lvol_memory_log_close(store->super.uuid, store->found_notes, is_erased);
    store->found_notes = NULL;
    free(store->replayed);
    store->replayed = NULL;
}

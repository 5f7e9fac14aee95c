/*
 * The log: a ring of intents, which count in any order. A block of the drive's is written again as
 * intents are added to it, so one write is under way at a time, and takes all that are wanted by
 * then. Without a memory log, each is wanted at once.
 */
#include <string.h>

#include "bdev/lvol/writer.h"

/* Opening a store reads the data of the drive's intents, so these bound that time. */
#define PENDING_BYTES_MAX (192 * MIB)
#define CHECKPOINT_BYTES (64 * MIB)

static uint64_t bytes_of(const struct lvol_store *store, const struct lvol_parts *parts)
{
    return (uint64_t)lvol_parts_count(parts) << store->part_shift;
}

/* Whether the pending intents must stay few enough for the drive's log. */
static bool is_bound_to_drive(const struct lvol_log *log)
{
    return !log->has_pointer || log->has_had_urgent;
}

static bool drive_log_is_due(const struct lvol_log *log)
{
    return log->pending_bytes >= CHECKPOINT_BYTES ||
           log->appended - log->checkpointed >= log->capacity / 2;
}

bool lvol_log_admits(struct lvol_log *log, const struct lvol_step *step)
{
    uint64_t count = log->appended + log->promised - log->checkpointed;

    log->has_had_urgent |= step->is_urgent;
    if (!is_bound_to_drive(log))
        return count < log->room;
    return count < log->capacity && log->pending_bytes < PENDING_BYTES_MAX;
}

static struct lvol_overlay *overlay_of(const struct lvol_store *store, uint32_t slot)
{
    return &store->overlays[store->slots[slot].overlay];
}

void lvol_log_append(struct lvol_writer *writer, struct lvol_step *step, bool failed)
{
    struct lvol_log *log = &writer->log;
    struct lvol_overlay *overlay = overlay_of(writer->store, step->slot);
    struct lvol *lvol = step->lvol;
    struct lvol_entry *entry = step->logged = lvol_log_entry(log, log->appended);

    *entry = (struct lvol_entry){.intent = {lvol->record.id, step->index, step->cluster},
                                 .position = log->appended,
                                 .previous = overlay->last_position,
                                 .lvol = lvol,
                                 .step = step,
                                 .slot = step->slot,
                                 .holds_step = step->is_urgent || !log->has_pointer};
    if (!failed)
        entry->intent.parts = step->fresh;
    overlay->last_position = entry->position;
    log->promised--;
    counter_add(&log->appended, 1);
    log->pending_bytes += bytes_of(writer->store, &entry->intent.parts);
    store_relaxed(&writer->store->has_intents, true);
    if (step->is_urgent)
        lvol->relied_until = log->appended;
    if (entry->holds_step) {
        step->holds++;
        log->wanted = log->appended;
    }
}

bool lvol_log_request(struct lvol_writer *writer, uint64_t end)
{
    struct lvol_log *log = &writer->log;

    if (end > log->wanted &&
        (end - log->checkpointed > log->capacity || log->pending_bytes >= PENDING_BYTES_MAX))
        return false;
    log->wanted = MAX(log->wanted, end);
    if (drive_log_is_due(log))
        lvol_want(writer->store, LVOL_WANT_CHECKPOINT);
    return true;
}

static void hash_appended(struct lvol_writer *writer)
{
    struct lvol_log *log = &writer->log;
    unsigned shift = writer->store->part_shift;

    for (; log->hashed < log->appended; log->hashed++) {
        struct lvol_entry *entry = lvol_log_entry(log, log->hashed);
        struct lvol_intent *intent = &entry->intent;

        lvol_parts_foreach_run (&intent->parts, first, end)
            intent->hash = lvol_hash_parts(
                intent->hash, entry->step->buffer + (first << shift) - entry->step->start,
                (end - first) << shift, shift);
    }
}

static uint32_t place_of(const struct lvol_log *log, uint64_t position)
{
    return (position - log->origin) % log->capacity;
}

/* Each place gets the last intent that was sent there, unless that is checkpointed. */
static void encode(struct lvol_writer *writer, uint32_t number, struct lvol_sector *sector)
{
    struct lvol_log *log = &writer->log;
    uint32_t last = place_of(log, log->sent - 1);

    memset(sector, 0, sizeof(*sector));
    for (uint32_t i = 0, place = number * LVOL_SECTOR_INTENTS;
         i < LVOL_SECTOR_INTENTS && place < log->capacity; i++, place++) {
        uint32_t age = (last + log->capacity - place) % log->capacity;

        if (age < log->sent - log->checkpointed)
            sector->intents[i] = lvol_log_entry(log, log->sent - 1 - age)->intent;
    }
    if (log->memory)
        sector->pointer = log->memory->pointer;
    lvol_sector_sign(sector, writer->store->super.uuid, LVOL_LOG, number);
}

static void log_written(struct bdev_io *io)
{
    struct lvol_writer *writer = container_of(io, struct lvol_writer, log.io);
    struct lvol_log *log = &writer->log;
    int status = lvol_fail_store(writer->store, io->status, "a write of the log");

    log->write_failed |= status != 0;
    if (log->memory && !status)
        store_relaxed(&log->has_pointer, true);
    /* An ending step can start another, whose intent must wait for the next write. */
    for (uint64_t position = MAX(log->confirmed, log->checkpointed); position < log->sent;
         position++) {
        struct lvol_entry *entry = lvol_log_entry(log, position);

        if (entry->holds_step)
            lvol_step_drop_hold(entry->step, status);
    }
    log->confirmed = log->sent;
    if (status)
        lvol_writer_retry(writer);
    lvol_sync_retry(writer);
    lvol_writer_check_drained(writer);
}

void lvol_log_send(struct lvol_writer *writer)
{
    struct lvol_store *store = writer->store;
    struct lvol_log *log = &writer->log;
    struct lvol_sector *sectors = (void *)(writer->stage + LVOL_STAGE_BYTES);

    hash_appended(writer);
    if (log->confirmed < log->sent || MAX(log->sent, log->checkpointed) >= log->wanted)
        return;
    ASSERT(log->wanted - log->checkpointed <= log->capacity);
    log->confirmed = log->sent = MAX(log->sent, log->checkpointed);

    uint32_t block_sectors = store->super.block_size / LVOL_SECTOR;
    uint32_t place = place_of(log, log->sent), flags = BDEV_INTERNAL;
    uint32_t first = align_down(place / LVOL_SECTOR_INTENTS, block_sectors);
    uint64_t offset;
    uint32_t room = lvol_area_locate(store, LVOL_LOG, first, &offset);
    uint32_t end = MIN(place + (log->wanted - log->sent), log->capacity);

    end = MIN(end, (first + MIN(room, LVOL_LOG_WRITE_BYTES / LVOL_SECTOR)) * LVOL_SECTOR_INTENTS);
    for (; place < end; place++, log->sent++) {
        const struct lvol_entry *entry = lvol_log_entry(log, log->sent);

        flags |= entry->holds_step ? entry->step->parent->flags & BDEV_FUA : 0;
    }

    uint32_t count = align_up(howmany(end, LVOL_SECTOR_INTENTS), block_sectors) - first;
    for (uint32_t i = 0; i < count; i++)
        encode(writer, first + i, &sectors[i]);
    log->used_sectors = MAX(log->used_sectors, first + count);
    if (log->memory)
        store_release(&log->memory->is_needed, true);
    log->iov = (struct iovec){sectors, (size_t)count * LVOL_SECTOR};
    log->io = (struct bdev_io){.op = BDEV_WRITE,
                               .flags = flags,
                               .iov = &log->iov,
                               .iov_count = 1,
                               .offset = offset,
                               .length = log->iov.iov_len,
                               .done = log_written};
    bdev_submit(store->base, &log->io);
}

static struct lvol_note *note_of(const struct lvol_log *log, const struct lvol_entry *entry)
{
    return &log->memory->notes[entry - log->entries];
}

/* The daemon can die between any two of these stores. */
static void write_note(const struct lvol_log *log, const struct lvol_entry *entry)
{
    struct lvol_note *note = note_of(log, entry);

    store_relaxed(&note->position, 0);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    note->intent = entry->intent;
    store_release(&note->position, entry->position);
    store_relaxed(&entry->lvol->noted_until, MAX(entry->lvol->noted_until, entry->position + 1));
}

void lvol_log_end_step(struct lvol_writer *writer, struct lvol_step *step)
{
    struct lvol_store *store = writer->store;
    const struct lvol_log *log = &writer->log;
    struct lvol_entry *entry = step->logged;
    bool is_due = is_bound_to_drive(log) ? drive_log_is_due(log)
                                         : log->appended - log->checkpointed >= log->room / 2;

    hash_appended(writer);
    entry->step = NULL;
    entry->failed = step->status != 0;
    if (!step->status && log->memory)
        write_note(log, entry);
    if (!step->status)
        lvol_parts_add(&overlay_of(store, step->slot)->readable, &step->fresh);
    lvol_want(store, is_due || writer->needs_checkpoint ? LVOL_WANT_CHECKPOINT
                                                        : LVOL_WANT_CHECKPOINT_SOON);
}

/* The next of a cluster's pending intents, from `position` back, that made any of them valid. */
static struct lvol_entry *find_first_write(struct lvol_log *log, uint64_t position,
                                           const struct lvol_parts *parts)
{
    for (struct lvol_entry *entry; position >= log->checkpointed; position = entry->previous) {
        entry = lvol_log_entry(log, position);
        if (!entry->step && !entry->failed && lvol_parts_meet(&entry->intent.parts, parts))
            return entry;
    }
    return NULL;
}

#define foreach_first_write(log, overlay, parts, entry)                                            \
    for (struct lvol_entry * (entry) = find_first_write(log, (overlay)->last_position, parts);     \
         entry; (entry) = find_first_write(log, (entry)->previous, parts))

bool lvol_log_allows_rewrite(struct lvol_log *log, const struct lvol_overlay *overlay,
                             const struct lvol_step *step)
{
    if (!log->memory || step->is_urgent || load_relaxed(&step->lvol->store->failed))
        return false;
    foreach_first_write (log, overlay, &step->again, entry)
        if (entry->position < step->lvol->relied_until)
            return false;
    return true;
}

void lvol_log_note_rewrite(struct lvol_log *log, const struct lvol_overlay *overlay,
                           const struct lvol_step *step)
{
    foreach_first_write (log, overlay, &step->again, entry) {
        store_relaxed(&note_of(log, entry)->position, entry->position | LVOL_NOTE_REWRITTEN);
        step->lvol->rewritten_until = MAX(step->lvol->rewritten_until, entry->position + 1);
    }
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

void lvol_log_restart(struct lvol_log *log, uint32_t capacity)
{
    /* One position is left out: it stands for the notes that opening the store has found. */
    uint64_t origin = log->appended + 1;

    log->origin = log->confirmed = log->sent = log->wanted = log->hashed = origin;
    store_relaxed(&log->checkpointed, origin);
    store_relaxed(&log->appended, origin);
    store_relaxed(&log->has_pointer, false);
    log->has_had_urgent = false;
    log->capacity = capacity;
    if (log->memory)
        log->memory->pointer.origin = origin;
}

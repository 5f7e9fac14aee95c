/* Moves what the log says into the tables, and pauses the writer for other changes. */
#include <string.h>

#include "bdev/lvol/writer.h"

/* Bounds how long one call keeps the reactor from its requests. */
#define ENTRIES_AT_ONCE 256

struct checkpoint {
    struct lvol_store *store;
    uint64_t first, next, end; /* positions in the log */
    uint32_t overlays, slots;  /* lists of those that reactors may still be reading */
};

static void cut(void *argument)
{
    struct checkpoint *checkpoint = argument;
    struct lvol_log *log = &checkpoint->store->writer->log;

    checkpoint->first = checkpoint->next = checkpoint->end = log->checkpointed;
    while (checkpoint->end < log->appended && !lvol_log_entry(log, checkpoint->end)->step)
        checkpoint->end++;
}

static const struct lvol_parts *valid_parts(const struct lvol_entry *entry)
{
    static const struct lvol_parts none;

    return entry->failed ? &none : &entry->intent.parts;
}

static void checkpoint_entry(struct checkpoint *checkpoint, struct lvol_entry *entry)
{
    struct lvol_store *store = checkpoint->store;
    struct lvol_slot *slot = &store->slots[entry->slot];
    struct lvol_overlay *overlay = &store->overlays[slot->overlay];

    lvol_parts_add(&overlay->writable, valid_parts(entry));
    store->writer->log.pending_bytes -= (uint64_t)lvol_parts_count(&entry->intent.parts)
                                        << store->part_shift;
    if (--overlay->intents)
        return;
    overlay->next_free = checkpoint->overlays;
    checkpoint->overlays = slot->overlay;
    store_release(&slot->overlay, 0);
    if (store->owners[slot->key].index & LVOL_OWNER_PARTIAL)
        return;
    /* A reactor that has just found the slot finds all parts there, and never looks under it. */
    lvol_map_set(&entry->lvol->map, entry->intent.index, LVOL_IN_PLACE | slot->key);
    store_relaxed(&slot->next_free, checkpoint->slots);
    checkpoint->slots = entry->slot;
}

static void checkpoint_some(void *argument)
{
    struct checkpoint *checkpoint = argument;
    struct lvol_writer *writer = checkpoint->store->writer;

    for (unsigned i = 0; i < ENTRIES_AT_ONCE && checkpoint->next < checkpoint->end; i++)
        checkpoint_entry(checkpoint, lvol_log_entry(&writer->log, checkpoint->next++));
    store_relaxed(&writer->log.checkpointed, checkpoint->next);
    store_relaxed(&checkpoint->store->has_intents, writer->log.checkpointed < writer->log.appended);
}

static void recycle(void *argument)
{
    struct checkpoint *checkpoint = argument;
    struct lvol_store *store = checkpoint->store;
    struct lvol_writer *writer = store->writer;

    for (uint32_t number; (number = checkpoint->overlays);) {
        checkpoint->overlays = store->overlays[number].next_free;
        store->overlays[number].next_free = writer->first_free_overlay;
        writer->first_free_overlay = number;
    }
    for (uint32_t number; (number = checkpoint->slots) != LVOL_NO_SLOT;) {
        checkpoint->slots = store->slots[number].next_free;
        lvol_release_slot(store, number);
    }
    if (writer->log.checkpointed < writer->log.appended)
        lvol_want(store, LVOL_WANT_CHECKPOINT_SOON);
    lvol_writer_retry(writer);
}

static int save(struct checkpoint *checkpoint)
{
    struct lvol_store *store = checkpoint->store;
    int rc = lvol_flush(store, LVOL_FLUSH_DATA);

    if (rc < 0)
        return rc;
    /* From here on every reactor has seen the overlays, and leaves the slots' bits alone. */
    lvol_barrier();
    /* A guest's flush, beside this one, may have been the one to hear of a loss. */
    if (load_relaxed(&store->failed))
        return -EIO;
    for (uint64_t position = checkpoint->first; position < checkpoint->end; position++) {
        const struct lvol_entry *entry = lvol_log_entry(&store->writer->log, position);

        lvol_store_parts(entry->lvol, entry->intent.index, entry->slot, valid_parts(entry));
    }
    return lvol_table_commit(store, LVOL_FLUSH_CHECKPOINT);
}

int lvol_checkpoint(struct lvol_store *store)
{
    struct checkpoint checkpoint = {store, .slots = LVOL_NO_SLOT};
    struct reactor *reactor = store->writer->reactor;

    reactor_call(reactor, cut, &checkpoint);
    if (checkpoint.first == checkpoint.end && !load_relaxed(&store->failed))
        return 0;

    int rc = load_relaxed(&store->failed) ? -EIO : save(&checkpoint);
    /* Whoever opens it next believes the memory log, unless the drive has failed a flush. */
    if (rc < 0 && store->writer->log.memory && !store->has_flushed_as_failed &&
        !load_relaxed(&store->flush_failed)) {
        store->has_flushed_as_failed = true;
        lvol_flush(store, LVOL_FLUSH_DATA);
    }
    while (rc == 0 && checkpoint.next < checkpoint.end)
        reactor_call(reactor, checkpoint_some, &checkpoint);
    lvol_barrier();
    for (uint32_t slot = checkpoint.slots; slot != LVOL_NO_SLOT;
         slot = store->slots[slot].next_free)
        lvol_store_slot(store, slot, LVOL_SLOT_EMPTY);
    reactor_call(reactor, recycle, &checkpoint);
    return rc;
}

/* Real zeros are written, so that a file keeps the blocks, and the log's writes need none. */
int lvol_erase_log(struct lvol_store *store, uint32_t first, uint32_t end)
{
    struct lvol_batch batch = {store->base};
    uint64_t offset;

    if (first >= end)
        return 0;
    memset(store->buffer, 0, (size_t)(end - first) * LVOL_SECTOR);
    for (uint32_t count; first < end; first += count) {
        count = lvol_area_locate(store, LVOL_LOG, first, &offset);
        count = MIN(count, end - first);
        lvol_batch_add(&batch, BDEV_WRITE, offset, (uint64_t)count * LVOL_SECTOR, store->buffer);
    }
    return lvol_fail_store(store, lvol_batch_wait(&batch), "a write of the log")
               ?: lvol_flush(store, LVOL_FLUSH_LOG);
}

struct pause {
    struct lvol_writer *writer;
    struct event drained;
};

static void stop_writer(void *argument)
{
    struct pause *pause = argument;

    ASSERT(!pause->writer->paused);
    pause->writer->paused = true;
    pause->writer->drained = &pause->drained;
    lvol_writer_check_drained(pause->writer);
}

int lvol_pause(struct lvol_store *store)
{
    struct pause pause = {store->writer};
    struct lvol_log *log = &store->writer->log;
    int rc;

    reactor_call(store->writer->reactor, stop_writer, &pause);
    reactor_await(&pause.drained);
    if ((rc = lvol_checkpoint(store)) < 0 || (rc = lvol_erase_log(store, 0, log->used_sectors)) < 0)
        return rc;
    log->used_sectors = 0;
    if (log->memory)
        log->memory->is_needed = false;
    return 0;
}

static void start_writer(void *argument)
{
    struct lvol_store *store = argument;
    struct lvol_writer *writer = store->writer;
    uint32_t capacity = lvol_area_sectors(store, LVOL_LOG) * LVOL_SECTOR_INTENTS;

    if (!load_relaxed(&store->failed))
        lvol_log_restart(&writer->log, MIN(capacity, lvol_bounds.intents));
    store->has_held_writes_up |= writer->blocked.first != NULL;
    writer->is_ready = true;
    writer->paused = false;
    lvol_writer_retry(writer);
}

/* Without one, the log takes no more memory than the drive's needs. */
static void get_memory_log(struct lvol_store *store)
{
    struct lvol_log *log = &store->writer->log;

    store->has_asked_for_notes = true;
    if (!lvol_is_on_fabric(store))
        store_release(&log->memory, lvol_memory_log_create(store->super.uuid, lvol_bounds.notes));
    log->room = log->memory ? lvol_bounds.notes : lvol_bounds.intents;
}

void lvol_resume(struct lvol_store *store)
{
    if (!store->has_asked_for_notes)
        get_memory_log(store);
    lvol_publish_layers(store);
    lvol_count_reserved(store);
    reactor_call(store->writer->reactor, start_writer, store);
}

/* Whether a write may start at the writer, and what it is given when it does. */
#include "bdev/lvol/external.h"
#include "bdev/lvol/writer.h"

/* So many times a cluster's last part may be rewritten at once, before the cluster is filled. */
#define REWRITES_MAX 2

static struct lvol_overlay *overlay_of(const struct lvol_store *store, const struct lvol_slot *slot)
{
    return slot->overlay ? &store->overlays[slot->overlay] : NULL;
}

static enum lvol_verdict send_to(struct lvol_step *step, enum lvol_next next)
{
    lvol_request_of(step->parent)->next = next;
    return LVOL_ELSEWHERE;
}

static enum lvol_verdict refuse(struct lvol_step *step, int status)
{
    step->parent->status = status;
    return LVOL_ELSEWHERE;
}

static enum lvol_verdict await_checkpoint(struct lvol_writer *writer, struct lvol_step *step)
{
    if (load_relaxed(&writer->store->failed))
        return refuse(step, -EIO);
    lvol_writer_await_checkpoint(writer);
    return LVOL_BLOCKED;
}

/*
 * A guest that appends in less than whole parts, as a journal or a misaligned partition does, would
 * wait for a checkpoint in each of them. It waits for one copy of the cluster instead.
 */
static bool keeps_appending(const struct lvol_step *step, struct lvol_slot *slot,
                            const struct lvol_parts *readable, unsigned end)
{
    struct lvol_parts before = lvol_parts_range(0, end);

    if (!lvol_parts_is_empty(lvol_parts_without(*readable, &before)) ||
        load_relaxed(&step->lvol->doubt_floor) || load_relaxed(&step->lvol->external) ||
        slot->rewrites > REWRITES_MAX)
        return false;
    return slot->rewrites++ == REWRITES_MAX;
}

static bool meets_another(struct lvol_writer *writer, const struct lvol_step *step)
{
    struct lvol_step *other;

    LIST_FOREACH (other, &writer->writing, link)
        if (other->index == step->index && other->lvol == step->lvol && other->start < step->end &&
            step->start < other->end) {
            other->contended = true;
            return true;
        }
    return false;
}

static bool needs_leaf(const struct lvol_step *step)
{
    return !lvol_map_owns_leaf(&step->lvol->map, lvol_map_of(step->lvol->parent),
                               step->index / LVOL_LEAF_ENTRIES);
}

static enum lvol_verdict admit_cluster(struct lvol_writer *writer, struct lvol_step *step)
{
    struct lvol_store *store = writer->store;
    struct lvol_request *request = lvol_request_of(step->parent);

    request->lacks_memory = false;
    if (!lvol_has_room(step->lvol))
        return send_to(step, LVOL_NEXT_SPACE);
    if (!store->free_slots || (needs_leaf(step) && !writer->leaf_count)) {
        lvol_want(store, LVOL_WANT_SUPPLIES);
        request->lacks_memory = writer->starved;
        return writer->starved ? send_to(step, LVOL_NEXT_SPACE) : LVOL_BLOCKED;
    }
    /* The worker may have the last free clusters for a moment. */
    return lvol_bits_lowest(&store->free) == UINT32_MAX ? LVOL_BLOCKED : LVOL_GO;
}

static bool has_overlay_left(const struct lvol_writer *writer)
{
    return writer->first_free_overlay || writer->touched_overlays < lvol_bounds.notes;
}

/* Whether the step covers only some of the part at `at`, and the rest is yet to be fetched. */
static bool lacks_edge(const struct lvol_step *step, uint32_t entry, uint32_t at)
{
    const struct lvol_store *store = step->lvol->store;
    uint32_t start = align_down(at, BIT(store->part_shift)), end = start + BIT(store->part_shift);
    uint64_t offset = lvol_offset_of(store, step->index) + start;

    return (step->from > start || step->to < end) && !load_relaxed(&step->lvol->doubt_floor) &&
           lvol_is_external(step->lvol, lvol_resolve(store, entry, start, end).cluster, offset) &&
           !lvol_fetched_part(step->parent, offset);
}

enum lvol_verdict lvol_admit(struct lvol_writer *writer, struct lvol_step *step)
{
    struct lvol_store *store = writer->store;

    if (!writer->is_ready)
        lvol_want(store, LVOL_WANT_REPAIR);
    if (!writer->is_ready || writer->paused)
        return LVOL_BLOCKED;
    if (!load_relaxed(&store->repaired))
        return refuse(step, -EIO);
    if (load_relaxed(&step->lvol->is_frozen))
        return refuse(step, -EROFS);

    uint32_t entry = lvol_map_entry(&step->lvol->map, step->index);
    if (unlikely(load_relaxed(&step->lvol->external))) {
        if (lacks_edge(step, entry, step->from))
            return send_to(step, LVOL_NEXT_FETCH);
        if (lacks_edge(step, entry, step->to - 1))
            step->to = step->end = align_down(step->to - 1, BIT(store->part_shift));
    }

    unsigned first = step->from >> store->part_shift;
    unsigned end = howmany(step->to, BIT(store->part_shift));
    struct lvol_parts wanted = lvol_parts_range(first, end);

    step->again = (struct lvol_parts){0};
    step->fresh = entry & LVOL_IN_PLACE ? (struct lvol_parts){0} : wanted;
    if (entry & LVOL_IN_PLACE && entry & LVOL_PARTIAL) {
        struct lvol_slot *slot = lvol_slot_of(store, entry);
        const struct lvol_overlay *overlay = overlay_of(store, slot);

        step->fresh = lvol_parts_without(wanted, overlay ? &overlay->readable : &slot->bits);
        wanted = lvol_parts_without(wanted, &step->fresh);
        if (overlay)
            step->again = lvol_parts_without(wanted, &overlay->writable);
        if (!lvol_parts_is_empty(step->again) &&
            !lvol_log_allows_rewrite(&writer->log, overlay, step))
            return keeps_appending(step, slot, &overlay->readable, end)
                       ? send_to(step, LVOL_NEXT_FILL)
                       : await_checkpoint(writer, step);
    }
    if (lvol_parts_has(&step->fresh, first))
        step->start = first << store->part_shift;
    if (lvol_parts_has(&step->fresh, end - 1))
        step->end = end << store->part_shift;
    if (meets_another(writer, step))
        return LVOL_BLOCKED;
    if (lvol_parts_is_empty(step->fresh))
        return LVOL_GO;
    if (load_relaxed(&store->failed))
        return refuse(step, -EIO);
    if (!lvol_log_admits(&writer->log, step) || !has_overlay_left(writer))
        return await_checkpoint(writer, step);
    return entry & LVOL_IN_PLACE ? LVOL_GO : admit_cluster(writer, step);
}

/* The new cluster has no valid part, so the volume shows what it did. */
static uint32_t give_cluster(struct lvol_writer *writer, const struct lvol_step *step,
                             uint32_t inherited)
{
    struct lvol_store *store = writer->store;
    struct lvol *lvol = step->lvol;
    uint32_t slot = lvol_take_slot(store, lvol_take_cluster(lvol, step->index), inherited);
    uint32_t entry = LVOL_IN_PLACE | LVOL_PARTIAL | slot;
    bool running_low = store->free_slots == LVOL_SPARE_SLOTS;

    if (needs_leaf(step)) {
        lvol_map_adopt_leaf(&lvol->map, step->index / LVOL_LEAF_ENTRIES,
                            writer->leaves[--writer->leaf_count]);
        running_low |= writer->leaf_count == LVOL_SPARE_LEAVES / 2;
    }
    if (running_low)
        lvol_want(store, LVOL_WANT_SUPPLIES);
    lvol_map_set(&lvol->map, step->index, entry);
    counter_add(&lvol->owned, 1);
    return entry;
}

static void attach_overlay(struct lvol_writer *writer, struct lvol_slot *slot)
{
    uint32_t number = writer->first_free_overlay ?: ++writer->touched_overlays;
    struct lvol_overlay *overlay = &writer->store->overlays[number];

    writer->first_free_overlay = overlay->next_free;
    *overlay = (struct lvol_overlay){slot->bits, slot->bits};
    store_release(&slot->overlay, number);
}

void lvol_bind(struct lvol_writer *writer, struct lvol_step *step)
{
    struct lvol_store *store = writer->store;
    uint32_t entry = lvol_map_entry(&step->lvol->map, step->index);

    if (!(entry & LVOL_IN_PLACE))
        entry = give_cluster(writer, step, entry);
    step->cluster = lvol_cluster_of(store, entry);
    if (!lvol_parts_is_empty(step->again))
        lvol_log_note_rewrite(&writer->log, overlay_of(store, lvol_slot_of(store, entry)), step);
    if (lvol_parts_is_empty(step->fresh))
        return;

    struct lvol_slot *slot = lvol_slot_of(store, entry);
    if (!slot->overlay)
        attach_overlay(writer, slot);
    overlay_of(store, slot)->intents++;
    step->slot = entry & LVOL_NUMBER_MASK;
    writer->log.promised++;
}

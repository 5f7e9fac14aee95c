/* Slots, which list the valid parts of a cluster or the zero marks of a layer. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "bdev/lvol/writer.h"

#define FIRST_SECTORS 128
#define STEP_SECTORS_MAX 8192
#define ROOM_MIN (2 * LVOL_INTENTS_MAX)
#define HUGE_SLOTS 0x40000

struct lvol_bounds lvol_bounds = {LVOL_INTENTS_MAX, LVOL_SLOTS_MAX, LVOL_NOTES_MAX};

static uint32_t sectors_max(const struct lvol_store *store)
{
    return MIN(lvol_area_sectors(store, LVOL_SLOTS), store->slot_room / LVOL_SECTOR_SLOTS);
}

uint32_t lvol_slots_wanted(const struct lvol_store *store, uint32_t cluster_count)
{
    uint32_t for_parts =
        store->part_shift < store->layout.shift ? cluster_count : MIN(cluster_count, ROOM_MIN);

    return MIN(for_parts + cluster_count / 64 + 2 * LVOL_SECTOR_SLOTS, LVOL_SLOTS_MAX);
}

int lvol_slots_reserve(struct lvol_store *store, uint32_t cluster_count)
{
    uint32_t wanted = MAX(lvol_slots_wanted(store, cluster_count), ROOM_MIN);
    uint32_t sectors = howmany(MIN(wanted, lvol_bounds.slots), LVOL_SECTOR_SLOTS);

    sectors = MAX(align_up(sectors, LVOL_PAGE / LVOL_SECTOR), store->catalog.slot_sectors);

    uint32_t room = sectors * LVOL_SECTOR_SLOTS;
    size_t used = (size_t)store->catalog.slot_sectors * LVOL_SECTOR_SLOTS;
    struct lvol_slot *old = store->slots, *slots;

    if (room <= store->slot_room)
        return 0;
    if (lvol_bits_grow(&store->dirty[1], sectors) < 0 ||
        !(slots = pages_alloc(room * sizeof(*slots))))
        return -ENOMEM;
    madvise(slots, room * sizeof(*slots), used < HUGE_SLOTS ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
    if (old)
        memcpy(slots, old, used * sizeof(*slots));
    store_release(&store->slots, slots);
    if (old) {
        lvol_barrier();
        pages_free(old, store->slot_room * sizeof(*slots));
    }
    store->slot_room = room;
    return 0;
}

struct extension {
    struct lvol_store *store;
    uint32_t first, end;
};

static void add_to_free(void *argument)
{
    struct extension *extension = argument;
    struct lvol_store *store = extension->store;

    store->slots[extension->end - 1].next_free = store->first_free_slot;
    store->first_free_slot = extension->first;
    counter_add(&store->free_slots, extension->end - extension->first);
}

int lvol_slots_extend(struct lvol_store *store)
{
    uint32_t old = store->catalog.slot_sectors;
    uint32_t sectors = MIN(old + MIN(old ?: FIRST_SECTORS, STEP_SECTORS_MAX), sectors_max(store));
    struct extension extension = {store, old * LVOL_SECTOR_SLOTS,
                                  MIN(sectors * LVOL_SECTOR_SLOTS, lvol_bounds.slots)};
    int rc;

    if (extension.first >= extension.end ||
        !lvol_has_memory((extension.end - extension.first) * sizeof(*store->slots)))
        return 0;
    lvol_table_touch(store, LVOL_SLOTS, old, sectors);
    if ((rc = lvol_table_commit(store, LVOL_FLUSH_GROW)) < 0)
        return rc;
    store->catalog.slot_sectors = sectors;
    if ((rc = lvol_commit(store)) < 0)
        return rc;
    for (uint32_t number = extension.first; number < extension.end; number++)
        store->slots[number].next_free = number + 1;
    reactor_call(store->writer->reactor, add_to_free, &extension);
    return 1;
}

uint32_t lvol_take_slot(struct lvol_store *store, uint32_t key, uint32_t under)
{
    uint32_t number = store->first_free_slot;

    if (!store->free_slots)
        return LVOL_NO_SLOT;

    struct lvol_slot *slot = &store->slots[number];
    store->first_free_slot = slot->next_free;
    counter_add(&store->free_slots, -1);
    slot->bits = (struct lvol_parts){0};
    slot->key = key;
    slot->under = under;
    slot->rewrites = 0;
    return number;
}

void lvol_release_slot(struct lvol_store *store, uint32_t number)
{
    store->slots[number].next_free = store->first_free_slot;
    store->first_free_slot = number;
    counter_add(&store->free_slots, 1);
}

void lvol_store_slot(struct lvol_store *store, uint32_t number, int stored)
{
    if (stored || store->slots[number].stored)
        lvol_table_touch(store, LVOL_SLOTS, number / LVOL_SECTOR_SLOTS,
                         number / LVOL_SECTOR_SLOTS + 1);
    store->slots[number].stored = stored;
}

bool lvol_store_parts(struct lvol *lvol, uint32_t index, uint32_t number,
                      const struct lvol_parts *parts)
{
    struct lvol_store *store = lvol->store;
    struct lvol_slot *slot = &store->slots[number];

    lvol_parts_add(&slot->bits, parts);

    bool is_whole = lvol_parts_is_empty(lvol_parts_without(lvol_all_parts(store), &slot->bits));
    lvol_set_owner(store, slot->key, lvol->record.id, index | (is_whole ? 0 : LVOL_OWNER_PARTIAL));
    if (!is_whole)
        lvol_store_slot(store, number, LVOL_SLOT_PARTS);
    return is_whole;
}

static uint32_t mark_slot_count(const struct lvol_store *store, uint64_t size)
{
    return howmany(lvol_clusters_for(store, size), LVOL_PARTS);
}

int lvol_marks_grow(struct lvol *lvol, uint64_t size)
{
    uint32_t count = mark_slot_count(lvol->store, size);

    if (count <= lvol->mark_slot_room)
        return 0;

    uint32_t *slots = reallocarray(lvol->mark_slots, count, sizeof(*slots));
    if (!slots)
        return -ENOMEM;
    memset(slots + lvol->mark_slot_room, 0, (count - lvol->mark_slot_room) * sizeof(*slots));
    lvol->mark_slots = slots;
    lvol->mark_slot_room = count;
    return 0;
}

static uint32_t mark_slot_of(const struct lvol *lvol, uint32_t index)
{
    return (index / LVOL_PARTS < lvol->mark_slot_room ? lvol->mark_slots[index / LVOL_PARTS] : 0) -
           1;
}

bool lvol_has_mark(const struct lvol *lvol, uint32_t index)
{
    uint32_t number = mark_slot_of(lvol, index);

    return number != LVOL_NO_SLOT &&
           lvol_parts_has(&lvol->store->slots[number].bits, index % LVOL_PARTS);
}

/* Marks get half of the slots at most. Those of parts can always be had back, by filling. */
static bool has_slot_for_marks(const struct lvol_store *store)
{
    uint32_t count = MIN(store->catalog.slot_sectors * LVOL_SECTOR_SLOTS, lvol_bounds.slots);

    return store->free_slots && store->mark_slot_count < count / 2;
}

void lvol_supply_marks(struct lvol_store *store)
{
    if (store->free_slots < LVOL_PARTS ||
        store->mark_slot_count > store->catalog.slot_sectors * LVOL_SECTOR_SLOTS / 4)
        lvol_slots_extend(store);
}

bool lvol_prepare_mark(struct lvol *lvol, uint32_t index)
{
    struct lvol_store *store = lvol->store;

    if (mark_slot_of(lvol, index) != LVOL_NO_SLOT)
        return true;
    if (!has_slot_for_marks(store) || lvol_marks_grow(lvol, lvol->record.size) < 0)
        return false;
    lvol->mark_slots[index / LVOL_PARTS] =
        lvol_take_slot(store, index / LVOL_PARTS, lvol->record.id) + 1;
    store->mark_slot_count++;
    return true;
}

void lvol_set_mark(struct lvol *lvol, uint32_t index)
{
    struct lvol_parts mark = lvol_parts_range(index % LVOL_PARTS, index % LVOL_PARTS + 1);
    uint32_t number = mark_slot_of(lvol, index);

    lvol_parts_add(&lvol->store->slots[number].bits, &mark);
    lvol_store_slot(lvol->store, number, LVOL_SLOT_MARKS);
}

void lvol_marks_release(struct lvol *lvol)
{
    for (uint32_t i = 0; i < lvol->mark_slot_room; i++) {
        if (!lvol->mark_slots[i])
            continue;
        lvol_store_slot(lvol->store, lvol->mark_slots[i] - 1, LVOL_SLOT_EMPTY);
        lvol_release_slot(lvol->store, lvol->mark_slots[i] - 1);
        lvol->mark_slots[i] = 0;
        lvol->store->mark_slot_count--;
    }
}

#include "vhost/ring/iotlb.h"

/* The first entry that ends at `address` or later. NULL when there is none. */
static const struct iotlb_entry *find_from(const struct iotlb *table, uint64_t address)
{
    unsigned low = 0, high = table->count;

    while (low < high) {
        unsigned middle = (low + high) / 2;

        if (table->entries[middle].last < address)
            low = middle + 1;
        else
            high = middle;
    }
    return low < table->count ? &table->entries[low] : NULL;
}

static bool agree(const struct iotlb_entry *one, const struct iotlb_entry *other)
{
    return one->permissions == other->permissions &&
           one->front_end_address - one->first == other->front_end_address - other->first;
}

/* Appends the part of `entry` from `first` to `last`, if it has one. */
static void append(struct iotlb *table, struct iotlb_entry entry, uint64_t first, uint64_t last)
{
    struct iotlb_entry *end = &table->entries[table->count];

    first = MAX(first, entry.first);
    last = MIN(last, entry.last);
    if (first > last || !entry.permissions)
        return;
    if (table->count && end[-1].last + 1 == first && agree(&end[-1], &entry))
        end[-1].last = last;
    else
        table->entries[table->count++] = (struct iotlb_entry){
            first, last, entry.front_end_address + (first - entry.first), entry.permissions};
}

struct iotlb *iotlb_with(const struct iotlb *table, struct iotlb_entry range)
{
    struct iotlb *copy = must_alloc(sizeof(*copy) + (table->count + 2) * sizeof(range));

    for (unsigned i = 0; i < table->count && range.first > 0; i++)
        append(copy, table->entries[i], 0, range.first - 1);
    append(copy, range, 0, UINT64_MAX);
    for (unsigned i = 0; i < table->count && range.last < UINT64_MAX; i++)
        append(copy, table->entries[i], range.last + 1, UINT64_MAX);
    return copy;
}

bool iotlb_overlaps(const struct iotlb *table, uint64_t first, uint64_t last)
{
    const struct iotlb_entry *entry = find_from(table, first);

    return entry && entry->first <= last;
}

bool iotlb_contains(const struct iotlb *table, struct iotlb_entry range)
{
    const struct iotlb_entry *entry = find_from(table, range.last);

    return entry && entry->first <= range.first && agree(entry, &range);
}

bool iotlb_translate(const struct iotlb *table, struct iotlb_miss access, uint64_t *bytes,
                     uint64_t *front_end_address)
{
    const struct iotlb_entry *entry = find_from(table, access.address);

    if (!entry || entry->first > access.address ||
        !(entry->permissions & (access.writable ? IOTLB_WRITE : IOTLB_READ)))
        return false;
    *bytes = MIN(*bytes - 1, entry->last - access.address) + 1;
    *front_end_address = entry->front_end_address + (access.address - entry->first);
    return true;
}

/* The catalog's bytes: its head, a record for each layer, and the tail of runs and attributes. */
#include <stdio.h>
#include <string.h>

#include "base/crc32c.h"
#include "bdev/lvol/internal.h"
#include "bdev/lvol/quota.h"

/* The kind of attribute that is the store's own, and has layer 0. */
#define QUOTA_KIND 5

struct stored_quota {
    uint64_t bytes;
    char label[sizeof(struct label)];
};

#define FIELD(name)                                                                                \
    {                                                                                              \
        offsetof(struct lvol_record, name), sizeof(((struct lvol_record *)0)->name)                \
    }

/* By the kind of attribute. A kind is never given another meaning. */
static const struct field {
    size_t offset, bytes;
    bool is_text; /* it has only zeros after its first */
} fields[] = {
    [1] = FIELD(image_id),
    [2] = FIELD(transit),
    [3] = FIELD(source),
    [4] = {offsetof(struct lvol_record, labels), sizeof(struct labels), true},
    [8] = FIELD(encryption),
};

static size_t head_bytes(const struct lvol_catalog *catalog)
{
    return sizeof(*catalog) + (size_t)catalog->record_count * LVOL_RECORD_BYTES;
}

static size_t tail_run_bytes(const struct lvol_catalog *catalog)
{
    return (catalog->run_count - MIN(catalog->run_count, LVOL_HEAD_RUNS)) * sizeof(struct lvol_run);
}

static const char *tail_of(const struct lvol_catalog *catalog)
{
    return (const char *)catalog + head_bytes(catalog);
}

/* These return the length. With no `to`, they only measure it. */
static size_t encode_attribute(struct lvol_attribute attribute, const void *value, char *to)
{
    if (to)
        memcpy(mempcpy(to, &attribute, sizeof(attribute)), value, attribute.length);
    return sizeof(attribute) + align_up(attribute.length, 8);
}

static size_t encode_quotas(const struct lvol_store *store, char *to)
{
    size_t used = 0;

    for (uint32_t i = 0; i < store->quota_count; i++) {
        const struct label *label = &store->quotas[i].label;
        struct stored_quota stored = {store->quotas[i].bytes};
        struct lvol_attribute attribute = {0, QUOTA_KIND, sizeof(stored.bytes)};

        attribute.length +=
            snprintf(stored.label, sizeof(stored.label), "%s=%s", label->key, label->value);
        used += encode_attribute(attribute, &stored, to ? to + used : NULL);
    }
    return used;
}

static size_t encode_attributes(const struct lvol_record *record, char *to)
{
    size_t used = 0;

    for (size_t kind = 1; kind < ARRAY_SIZE(fields); kind++) {
        const char *value = (const char *)record + fields[kind].offset;
        struct lvol_attribute attribute = {record->id, kind, fields[kind].bytes};

        if (fields[kind].is_text)
            attribute.length = strnlen(value, attribute.length);
        while (attribute.length && !value[attribute.length - 1])
            attribute.length--;
        if (attribute.length)
            used += encode_attribute(attribute, value, to ? to + used : NULL);
    }
    return used;
}

size_t lvol_catalog_bytes(const struct lvol_store *store)
{
    size_t bytes = head_bytes(&store->catalog) + tail_run_bytes(&store->catalog);

    lvol_foreach (store, lvol)
        bytes += encode_attributes(&lvol->record, NULL);
    return bytes + encode_quotas(store, NULL);
}

static uint32_t head_crc(const struct lvol_catalog *catalog)
{
    size_t start = offsetof(struct lvol_catalog, record_count);

    return crc32c(0, (const char *)catalog + start, head_bytes(catalog) - start);
}

static uint32_t tail_crc(const struct lvol_catalog *catalog)
{
    return crc32c(0, tail_of(catalog), catalog->tail_bytes);
}

void lvol_catalog_encode(const struct lvol_store *store, struct lvol_catalog *catalog)
{
    char *to = (char *)(catalog + 1);

    *catalog = store->catalog;
    lvol_foreach (store, lvol)
        to = mempcpy(to, &lvol->record, LVOL_RECORD_BYTES);
    memcpy(catalog->runs, store->runs, sizeof(catalog->runs));
    to = mempcpy(to, store->runs + LVOL_HEAD_RUNS, tail_run_bytes(catalog));
    lvol_foreach (store, lvol)
        to += encode_attributes(&lvol->record, to);
    to += encode_quotas(store, to);
    catalog->tail_bytes = to - (char *)catalog - head_bytes(catalog);
    catalog->tail_crc = tail_crc(catalog);
    catalog->crc = head_crc(catalog);
}

/* What a newer format keeps in those fields is not known. */
static bool has_tail(const struct lvol_catalog *catalog)
{
    return catalog->features_to_read == LVOL_FEATURE_PARTS;
}

size_t lvol_catalog_length(const struct lvol_store *store, const struct lvol_catalog *catalog)
{
    size_t length = head_bytes(catalog) + (has_tail(catalog) ? catalog->tail_bytes : 0);

    return length <= store->super.catalog_bytes ? length : 0;
}

bool lvol_catalog_is_whole(const struct lvol_catalog *catalog)
{
    return catalog->crc == head_crc(catalog) &&
           (!has_tail(catalog) || catalog->tail_crc == tail_crc(catalog));
}

bool lvol_catalog_load_runs(struct lvol_store *store, const struct lvol_catalog *stored)
{
    const struct lvol_catalog *catalog = &store->catalog;

    if (catalog->run_count > LVOL_RUNS_MAX || tail_run_bytes(catalog) > catalog->tail_bytes)
        return false;
    memcpy(store->runs, catalog->runs, sizeof(catalog->runs));
    memcpy(store->runs + LVOL_HEAD_RUNS, tail_of(stored), tail_run_bytes(catalog));
    return true;
}

static const char *find_fault(const struct lvol_store *store, const struct lvol_record *record,
                              uint32_t previous_id)
{
    const struct lvol *parent = lvol_layer_find(store, record->parent);
    struct error ignored;

    if (record->id <= previous_id || record->id >= store->catalog.next_id)
        return "its id is out of order";
    if (record->block_shift && (record->block_shift > 12 || BIT(record->block_shift) < LVOL_SECTOR))
        return "its block size is impossible";
    if (record->size == 0 || record->size % lvol_block_size(store, record) ||
        record->size > LVOL_VOLUME_CLUSTERS_MAX << store->layout.shift)
        return "its size is impossible";
    if (record->flags & ~LVOL_KNOWN_FLAGS && !store->catalog.features_to_write)
        return "it has unknown flags";
    if (record->flags & LVOL_EXTERNAL && (record->parent || !(record->flags & LVOL_HIDDEN)))
        return "it is external, and yet a volume or a clone";
    if (record->parent &&
        (!parent || !(parent->record.flags & LVOL_READ_ONLY) || parent->record.size > record->size))
        return "its parent is missing, writable or larger";
    if (record->name[LVOL_NAME_BYTES - 1] ||
        (!(record->flags & LVOL_HIDDEN) &&
         (uuid_is_null(record->uuid) || lvol_check_name("volume", record->name, &ignored) < 0)))
        return "its name or UUID is impossible";
    return NULL;
}

static int load_quota(struct lvol_store *store, struct lvol_attribute attribute, const char *value)
{
    struct stored_quota stored = {0};

    if (attribute.layer || attribute.length >= sizeof(stored))
        return -EINVAL;
    memcpy(&stored, value, attribute.length);
    return lvol_quota_load(store, stored.label, stored.bytes);
}

static int load_attribute(struct lvol_store *store, struct lvol_attribute attribute,
                          const char *value)
{
    struct lvol *lvol = lvol_layer_find(store, attribute.layer);

    if (attribute.kind == QUOTA_KIND)
        return load_quota(store, attribute, value);
    if (attribute.kind >= ARRAY_SIZE(fields) || !fields[attribute.kind].bytes)
        return store->catalog.features_to_write ? 0 : -EINVAL;
    if (!lvol || attribute.length > fields[attribute.kind].bytes)
        return -EINVAL;

    /* A salvage goes on with the record, so it gets nothing that is impossible. */
    struct lvol_record record = lvol->record;
    memcpy((char *)&record + fields[attribute.kind].offset, value, attribute.length);
    if (record.transit.state >= LVOL_TRANSIT_STATES || !labels_are_valid(&record.labels) ||
        !lvol_encryption_is_valid(&record))
        return -EINVAL;
    lvol->record = record;
    return 0;
}

/* Returns 0, -ENOMEM, or -EINVAL for damage. */
static int load_attributes(struct lvol_store *store, const struct lvol_catalog *catalog)
{
    const char *tail = tail_of(catalog);
    struct lvol_attribute attribute;

    for (size_t at = tail_run_bytes(catalog); at < catalog->tail_bytes;
         at += align_up(attribute.length, 8)) {
        if (!range_fits(at, sizeof(attribute), catalog->tail_bytes))
            return -EINVAL;
        memcpy(&attribute, tail + at, sizeof(attribute));
        at += sizeof(attribute);

        int rc = range_fits(at, attribute.length, catalog->tail_bytes)
                     ? load_attribute(store, attribute, tail + at)
                     : -EINVAL;
        if (rc < 0)
            return rc;
    }
    return 0;
}

/*
 * A crash can come between the commit that takes a hidden layer's last child and the one that drops
 * it. Its clusters are used again only after the commit in repair().
 */
static void drop_orphans(struct lvol_store *store)
{
    for (uint32_t place = store->catalog.record_count; place-- > 0;) {
        struct lvol *lvol = store->layers[place];

        if ((lvol->record.flags & (LVOL_HIDDEN | LVOL_EXTERNAL)) != LVOL_HIDDEN || lvol->children)
            continue;
        lvol_layer_remove(lvol);
        lvol_layer_free(lvol, NULL, NULL);
        store->catalog_is_behind = true;
    }
}

int lvol_catalog_load(struct lvol_store *store, const struct lvol_catalog *catalog,
                      struct lvol_findings *findings)
{
    const char *stored = (const char *)(catalog + 1);
    uint32_t previous_id = 0;

    for (uint32_t i = 0; i < catalog->record_count; i++, stored += LVOL_RECORD_BYTES) {
        struct lvol_record record = {0};

        memcpy(&record, stored, LVOL_RECORD_BYTES);

        const char *fault = find_fault(store, &record, previous_id);
        if (fault) {
            lvol_note_damage(findings, "the catalog has layer %u, but %s", record.id, fault);
            findings->needs_salvage = true;
            continue;
        }

        struct lvol *lvol = lvol_layer_new(store, &record);
        if (!lvol)
            return -ENOMEM;
        lvol_set_parent(lvol, lvol_layer_find(store, record.parent));
        lvol_layer_insert(lvol);
        previous_id = record.id;
    }

    int rc = has_tail(catalog) && !findings->needs_salvage ? load_attributes(store, catalog) : 0;
    if (rc == -ENOMEM)
        return rc;
    if (rc < 0) {
        lvol_note_damage(findings, "the catalog has an impossible attribute");
        findings->needs_salvage = true;
    }
    if (!findings->needs_salvage)
        drop_orphans(store);
    return 0;
}

/* Allocation: fill the clusters, flush, write their entries, flush, and only then show them. */
#include "bdev/lvol/internal.h"

/* Copies that share the store's buffer: all the reads, and then all the writes. */
struct copier {
    struct lvol_store *store;
    struct lvol_batch batch;
    uint64_t piece_bytes, targets[LVOL_ROUND];
    unsigned count;
};

static int finish_copies(struct copier *copier)
{
    lvol_batch_wait(&copier->batch);
    for (unsigned i = 0; i < copier->count; i++)
        lvol_batch_add(&copier->batch, BDEV_WRITE, copier->targets[i], copier->piece_bytes,
                       copier->store->buffer + i * copier->piece_bytes);
    copier->count = 0;
    return lvol_batch_wait(&copier->batch);
}

static void copy_cluster(struct copier *copier, uint32_t from, uint32_t to)
{
    struct lvol_store *store = copier->store;
    uint64_t bytes = copier->piece_bytes;

    for (uint64_t at = 0; at < store->super.cluster_bytes; at += bytes) {
        if (copier->count * bytes == LVOL_BUFFER_BYTES)
            finish_copies(copier);
        lvol_batch_add(&copier->batch, BDEV_READ, lvol_offset_of(store, from) + at, bytes,
                       store->buffer + copier->count * bytes);
        copier->targets[copier->count++] = lvol_offset_of(store, to) + at;
    }
}

static int fill_clusters(struct lvol_store *store, struct lvol_need *needs, unsigned count)
{
    struct copier copier = {
        store, {store->base}, MIN(store->super.cluster_bytes, LVOL_BUFFER_BYTES)};
    bool wrote = false;

    for (struct lvol_need *need = needs; need < needs + count; need++) {
        uint32_t source = lvol_map_cluster(&need->lvol->map, need->index);
        bool zeroed = !source;

        need->cluster = lvol_take_cluster(store, &zeroed);
        if (source)
            copy_cluster(&copier, source, need->cluster);
        else if (!zeroed)
            lvol_batch_add(&copier.batch, BDEV_WRITE_ZEROES, lvol_offset_of(store, need->cluster),
                           store->super.cluster_bytes, NULL);
        wrote |= source || !zeroed;
    }
    return finish_copies(&copier) ?: wrote ? lvol_flush(store, LVOL_FLUSH_FILL) : 0;
}

/* Descendants must let go of the ancestor's cluster too, or it could be freed under them. */
static void redirect_descendants(const struct lvol_need *need)
{
    uint32_t old = lvol_map_cluster(&need->lvol->map, need->index);

    lvol_foreach (need->lvol->store, other) {
        other->marked = other->parent && (other->parent == need->lvol || other->parent->marked);
        if (other->marked && lvol_map_cluster(&other->map, need->index) == old)
            lvol_map_set(&other->map, need->index, need->cluster);
    }
}

int lvol_fill(struct lvol_store *store, struct lvol_need *needs, unsigned count)
{
    struct lvol_need *end = needs + count;
    int rc;

    ASSERT(count <= LVOL_ROUND);
    if ((rc = fill_clusters(store, needs, count)) < 0) {
        for (struct lvol_need *need = needs; need < end; need++)
            lvol_release_cluster(store, need->cluster, LVOL_CLEAR_NONE);
        return rc;
    }
    for (struct lvol_need *need = needs; need < end; need++)
        lvol_table_set(store, need->cluster, need->lvol->record.id, need->index);
    if ((rc = lvol_table_commit(store)) < 0)
        return rc;
    for (struct lvol_need *need = needs; need < end; need++) {
        if (need->lvol->children)
            redirect_descendants(need);
        lvol_map_set(&need->lvol->map, need->index, lvol_own_entry(need->lvol, need->cluster));
        counter_add(&need->lvol->owned, 1);
    }
    return 0;
}

/*
 * What an import does to a store. The data goes into a new volume that is marked as unfinished,
 * which is deleted if the transfer fails.
 *
 * A backup has the id of the snapshot that it was made from. Its volume then ends as a snapshot
 * with that id, and the volume that was asked for is a clone of it. A delta also has the id of its
 * base. It is written into a clone of that, and only when it is whole is the user's volume, which
 * has nothing of its own, moved from the old snapshot to the new one.
 *
 * These functions need the control lock.
 */
#pragma once

#include "bdev/lvol.h"
#include "target/nbd/transfer.h"

struct import_options {
    struct lvol_store *store;
    const char *name;
    uint64_t size;
    uint32_t block_size; /* 0 for the store's. A delta has that of its base */
    uint64_t bytes_per_second;
    struct labels labels; /* a delta has those of its volume instead */
    /* For a backup. Otherwise NULL and zeros. */
    const char *snapshot_name;
    uuid_t image_id;
    uuid_t base_id; /* zeros unless it is a delta */
};

/* Starts an import, and sets `created` to the unfinished volume. It needs a claim on the store. */
int import_start(const struct import_options *options, struct job **job, struct lvol **created,
                 struct error *error);
/* Does the same for a volume that is given in full. With `ends_read_only` it ends as a snapshot. */
int import_start_volume(struct lvol_store *store, struct lvol_options volume,
                        uint64_t bytes_per_second, struct job **job, struct lvol **created,
                        struct error *error);
/* Refuses a name that is taken, unless by what a killed daemon has left of an import: that goes. */
int import_free_name(struct lvol_store *store, const char *name, struct error *error);
/* Deletes the volumes whose imports were cut short, in a store that has just been opened. */
void import_sweep(struct lvol_store *store);
/*
 * Returns the id that a snapshot shares with all its restored copies, or NULL for a volume that can
 * still change.
 */
const unsigned char *image_id_of(const struct lvol *lvol);

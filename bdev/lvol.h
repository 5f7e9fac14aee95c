/*
 * Logical volumes, in stores on any bdev. These functions need the control lock and a claim on the
 * stack, and give the lock up while they wait. Its holder may read the `catalog`, `layers`,
 * `record` and `parent` fields.
 */
#pragma once

#include "bdev/lvol/types.h"

#define LVOL_DEFAULT_CLUSTER_BYTES MIB
#define LVOL_GROUP_MAX 256

struct job;

extern const struct bdev_ops lvol_ops;
extern TAILQ_HEAD(lvol_store_list, lvol_store) lvol_stores;

struct lvol_store_options {
    const char *name;
    uint32_t cluster_bytes, catalog_bytes, table_bytes, part_bytes; /* 0 for the default */
    enum lvol_clear clear;
    enum lvol_on_full on_full;
    bool force; /* overwrite whatever is recognised on the base */
};

enum lvol_open_mode {
    LVOL_OPEN_PROBE,   /* writes nothing; -EPERM unless the store has this host's seal */
    LVOL_OPEN_ADOPT,   /* seals it, if need be */
    LVOL_OPEN_SALVAGE, /* read-only, despite any damage; a read whose answer is in doubt fails */
    LVOL_OPEN_GUESS,   /* likewise, but such a read gets the likeliest answer */
};

struct lvol_label {
    char uuid[UUID_STR_LEN], name[LVOL_NAME_BYTES];
    bool sealed; /* by this host, for a bdev of this height */
};

int lvol_store_create(struct bdev *base, const struct lvol_store_options *options,
                      struct lvol_store **created, struct error *error);
/*
 * Opens the store on `base`. It returns -ENOENT if there is none, -EUCLEAN if it needs a salvage or
 * a repair, and -EPROTONOSUPPORT if its format is newer.
 */
int lvol_store_open(struct bdev *base, enum lvol_open_mode mode, struct lvol_store **opened,
                    struct error *error);
/* Opens a copy of a store, and permanently gives it this name, and it and its volumes new UUIDs. */
int lvol_store_open_copy(struct bdev *base, const char *name, struct lvol_store **opened,
                         struct error *error);
/* Reads only the header of a store that is not open. Fails as opening does. */
int lvol_store_identify(struct bdev *base, struct lvol_label *label, struct error *error);

/* The caller zeroes this, and sets the first three fields. */
struct lvol_check {
    bool repairs;
    bool guesses; /* the repair lets damaged volumes show the likeliest data, for good */
    /* Optional. Follows each stretch that was read, and ends the check with a negative errno. */
    int (*pace)(struct lvol_check *check, uint64_t bytes);

    uint64_t total_bytes;
    bool is_online, has_repaired;
    struct lvol_findings findings; /* from before the repair */
};

/*
 * Checks the store on `base`, open or not, and writes only to repair it. Damage is reported in the
 * findings, and is not a failure.
 */
int lvol_store_check(struct bdev *base, struct lvol_check *check, struct error *error);
/* Closes the store, and evicts its volumes' users. Removing the base does the same. */
void lvol_store_close(struct lvol_store *store);
/* For a call that would close or delete it: refuses while a volume is in use, unless forced. */
int lvol_store_check_unused(const struct lvol_store *store, bool force, struct error *error);
/* Deletes the store, and evicts its volumes' users. */
int lvol_store_delete(struct lvol_store *store, struct error *error);
int lvol_store_rename(struct lvol_store *store, const char *name, struct error *error);
int lvol_store_set_on_full(struct lvol_store *store, enum lvol_on_full on_full,
                           struct error *error);
/* Grows the store to the present size of its base. */
int lvol_store_grow(struct lvol_store *store, struct error *error);

/* These find an open store, or return NULL. */
struct lvol_store *lvol_store_on(const struct bdev *base);
struct lvol_store *lvol_store_named(const char *name);
struct lvol_store *lvol_store_with_uuid(const uuid_t uuid);
/* Returns whether it has been changed, or a volume has had a user, since it was opened. */
bool lvol_store_was_used(const struct lvol_store *store);

/*
 * A store's space, in clusters. `reserved` is promised to thick volumes, and is not part of `free`.
 */
struct lvol_space {
    uint32_t total, free, reserved;
};

struct lvol_space lvol_store_space(const struct lvol_store *store);

struct lvol_options {
    const char *name;
    uint64_t size;
    uint32_t flags; /* LVOL_THICK, LVOL_IMPORTING */
    enum lvol_clear clear;
    struct lvol *parent; /* may be NULL. A snapshot that is no larger, of which it is a clone */
    uuid_t image_id;     /* unless this is zeros, finishing its import makes it a snapshot */
    uint32_t block_size; /* 0 for the parent's, or else the store's */
    uuid_t uuid;         /* zeros for a new one */
    uuid_t taken_of;
    struct lvol_transit transit;       /* with a state, it is not made a bdev */
    uint64_t created;                  /* 0 for now */
    struct lvol_encryption encryption; /* zeros for the parent's, or else none */
    struct labels labels;
    bool ends_read_only; /* so the cap on overcommit does not refuse it */
};

int lvol_create(struct lvol_store *store, const struct lvol_options *options, struct lvol **created,
                struct error *error);
/* Takes a snapshot, of which the volume becomes a clone. The volume may be under load. */
int lvol_snapshot(struct lvol *lvol, const char *name, struct lvol **created, struct error *error);

struct lvol_snapshot {
    struct lvol *lvol;
    const char *name;
    bool thins; /* a thick volume gives up its guarantee of space */
    struct lvol *created;
    uuid_t uuid;                 /* zeros for a new one */
    const struct labels *labels; /* NULL for the volume's */
};

/*
 * Takes up to LVOL_GROUP_MAX snapshots at one instant, in any stores, or takes none. A crash leaves
 * all or none in each store.
 */
int lvol_snapshot_group(struct lvol_snapshot *items, unsigned count, struct error *error);
/* Drops all that was written since one of its snapshots or ancestors. The volume keeps its size. */
int lvol_rollback(struct lvol *lvol, struct lvol *snapshot, struct error *error);
/* Makes a writable clone. Of the options, only the name, the UUID and the labels are used. */
int lvol_clone(struct lvol *snapshot, const struct lvol_options *options, struct lvol **created,
               struct error *error);
int lvol_resize(struct lvol *lvol, uint64_t size, struct error *error);
int lvol_rename(struct lvol *lvol, const char *name, struct error *error);
int lvol_set_labels(struct lvol *lvol, const struct labels *labels, struct error *error);
int lvol_set_read_only(struct lvol *lvol, struct error *error);
/* It changes only the record, of a snapshot too. Later snapshots and clones copy it. */
int lvol_set_encryption(struct lvol *lvol, const struct lvol_encryption *encryption,
                        struct error *error);
bool lvol_encryption_is_valid(const struct lvol_record *record);
/* Makes all that was written durable, and lets others use the volume. */
int lvol_finish_import(struct lvol *lvol, struct error *error);
/* Makes a volume with no I/O and no data of its own a clone of `snapshot`, with that one's size. */
int lvol_rebase(struct lvol *lvol, struct lvol *snapshot, struct error *error);
/* Evicts the volume's users, and deletes it. Its descendants keep their contents. */
int lvol_delete(struct lvol *lvol, struct error *error);

/*
 * Makes a lazy image: a thin volume that shows `source` wherever it has not been written. The
 * options are as for lvol_clone().
 */
int lvol_clone_source(struct lvol_store *store, struct bdev *source,
                      const struct lvol_options *options, struct lvol **created,
                      struct error *error);
/*
 * Both make the volume, and all that descends from it, show something else wherever it has not been
 * written: a snapshot in its store, or any other bdev. It may be under load.
 */
int lvol_reparent(struct lvol *lvol, struct lvol *snapshot, struct error *error);
/*
 * With `same_image`, `source` must have the samples of the present one, and then serves the whole
 * chain.
 */
int lvol_reparent_to_source(struct lvol *lvol, struct bdev *source, bool same_image,
                            struct error *error);
/* Offers a new bdev to volumes that wait for their source. It needs no claim, and does not wait. */
void lvol_offer_source(const struct bdev *bdev);
/* Tries all missing sources again, since a change may have freed one. It too needs no claim. */
void lvol_retry_sources(void);
/* Returns the layer that stands for the volume's source, or NULL. */
const struct lvol *lvol_external_layer(const struct lvol *lvol);
/* Returns the state of the volume's source, or LVOL_SOURCE_GOOD if it has none. */
enum lvol_source_state lvol_source_state(const struct lvol *lvol);
/*
 * Moves `index` on to the next clusters in which a read-only volume differs from its nearest
 * snapshot or its source, and returns how many they are, or 0. It runs without the control lock.
 */
uint32_t lvol_next_changes(const struct lvol *lvol, uint32_t *index);

/* Copying a parent's data in. Anything but its deletion may happen to the volume between steps. */
struct lvol_flattening {
    struct lvol *lvol;
    enum lvol_flatten {
        LVOL_DECOUPLE, /* from the nearest snapshot */
        LVOL_INFLATE,  /* from all, and become thick */
    } how;
    const struct job *job;  /* its cancel ends a wait for a lazy image's source */
    uint64_t bytes_left;    /* as of the start, or of a finish that returned 1 */
    uint64_t skipped_bytes; /* of the last step: zeros, which it did not have to move */
    uint32_t index, origin_id;
    bool needs_source, has_checked_source;
};

int lvol_flatten_start(struct lvol_flattening *flattening, struct error *error);
/* Copies some data, and returns how many bytes, or 0 at the end. It needs no control lock. */
int64_t lvol_flatten_step(struct lvol_flattening *flattening, struct error *error);
/* Copies the little that is missing, and cuts the link. If that is much, it returns 1 instead. */
int lvol_flatten_finish(struct lvol_flattening *flattening, struct error *error);

/* Returns what the volume takes from its store's free space, its reservation included. */
uint32_t lvol_allocated_clusters(const struct lvol *lvol);
/* Returns what deleting it would add to the free space. For a snapshot, this walks its map. */
uint32_t lvol_exclusive_clusters(const struct lvol *lvol);

/* Returns the nearest ancestor that has not been deleted, or NULL. */
struct lvol *lvol_origin(const struct lvol *lvol);
/*
 * Returns the nearest ancestor that is not one of the volume's own snapshots, or NULL. It may be
 * hidden.
 */
const struct lvol *lvol_cloned_from(const struct lvol *lvol);
/* Refuses a volume whose import has not finished. */
int lvol_check_whole(const struct lvol *lvol, struct error *error);

/* Does some of the worker's work, and says if there was any. A manual reactor has no worker. */
bool lvol_store_step(struct lvol_store *store);

static inline struct lvol *lvol_of(const struct bdev *bdev)
{
    return container_of(bdev, struct lvol, bdev);
}

static inline bool lvol_is_encrypted(const struct lvol *lvol)
{
    return lvol->record.encryption.header_bytes;
}

static inline uint32_t lvol_clusters_for(const struct lvol_store *store, uint64_t bytes)
{
    return howmany(bytes, store->super.cluster_bytes);
}

static inline uint32_t lvol_block_size(const struct lvol_store *store,
                                       const struct lvol_record *record)
{
    return record->block_shift ? BIT(record->block_shift) : store->super.block_size;
}

/* Returns whether the store keeps a cluster for each that the layer does not own yet. */
static inline bool lvol_record_keeps_space(const struct lvol_record *record)
{
    return (record->flags & (LVOL_THICK | LVOL_READ_ONLY | LVOL_HIDDEN)) == LVOL_THICK;
}

/* Loops over all layers, hidden ones too, parents first. */
#define lvol_foreach(store, layer)                                                                 \
    for (struct lvol **layer##_at = (store)->layers, *(layer);                                     \
         layer##_at && layer##_at != (store)->layers + (store)->catalog.record_count &&            \
         ((layer) = *layer##_at);                                                                  \
         layer##_at++)

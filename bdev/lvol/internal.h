/*
 * The functions that the files of bdev/lvol/ share. Unless noted, they need the store's lock, or a
 * store that no other thread knows yet. docs/volume-format.md defines layer, index, part, slot,
 * zero mark and intent. "The base" is the bdev that holds the store.
 *
 * Three parties change a store. Any reactor overwrites parts that are checkpointed. One reactor,
 * the writer (writer.h), serves first writes: it owns the free space, and adds to the maps. Whoever
 * holds the store's lock owns the tables, and pauses the writer to take over its share as well.
 *
 * What keeps a store whole through any crash:
 * - A part is valid only if the tables say so, or an intent in the log does whose hash it has, or
 *   the memory log does while the drive has kept all that it was given.
 * - The tables say so only once its contents are durable. If its guest has been promised that it is
 *   durable, it is not overwritten until they do.
 * - The log is durably empty before anything changes that is not a first write.
 * - An entry's removal is durable, and requests that saw it have ended, before the cluster is free.
 * - A change of the catalog is in both copies before anything depends on it.
 * - Layer ids are never reused, so the entries of a deleted layer need no erasing.
 *
 * The lock's holder waits only for the base and for reactors. It never waits for a volume's
 * requests, which may be waiting for it.
 */
#pragma once

#include "bdev/lvol.h"

#define LVOL_BUFFER_BYTES (2 * LVOL_REGION_BYTES_MAX)

/* The simulator lowers these limits, so that it reaches them often. */
extern struct lvol_bounds {
    uint32_t intents, slots, notes; /* no fewer notes than intents */
} lvol_bounds;

/*
 * flush.c. Each flush that the store makes for itself is named by what it makes durable, so that
 * the simulator can leave one out and show that it is needed.
 */
enum lvol_flush {
    LVOL_FLUSH_OPEN,
    LVOL_FLUSH_ERASE,
    LVOL_FLUSH_SUPER,
    LVOL_FLUSH_DATA,
    LVOL_FLUSH_CHECKPOINT,
    LVOL_FLUSH_LOG,
    LVOL_FLUSH_FILL,
    LVOL_FLUSH_MARKS,
    LVOL_FLUSH_MERGE,
    LVOL_FLUSH_TABLE,
    LVOL_FLUSH_REPAIR,
    LVOL_FLUSH_FREEZE,
    LVOL_FLUSH_IMPORT,
    LVOL_FLUSH_FIRST_CATALOG,
    LVOL_FLUSH_SECOND_CATALOG,
    LVOL_FLUSH_GROW,
    LVOL_FLUSHES,
};

int lvol_flush_base(struct bdev *base, enum lvol_flush purpose);

/*
 * device.c. A batch of requests to the base that run in parallel. The caller zeroes it and sets
 * `base`.
 */
struct lvol_batch {
    struct bdev *base;
    /* Optional. It is asked during a wait, and returns true to cancel what can be cancelled. */
    bool (*gives_up)(const void *context, uint64_t waited_ns);
    const void *context;
    int status; /* the first failure, after which nothing more is sent */
    unsigned count, running;
    bool started;
    struct event done;
    struct lvol_transfer {
        struct bdev_io io;
        struct iovec iov;
        struct lvol_batch *batch;
    } transfers[32];
};

/* Adds a request, or extends the last one if they are adjacent. A full batch is run first. */
void lvol_batch_add(struct lvol_batch *batch, enum bdev_op op, uint64_t offset, uint64_t length,
                    void *buffer);
/* Submits the batch without waiting. Nothing more may be added before lvol_batch_wait(). */
void lvol_batch_start(struct lvol_batch *batch);
/* Submits the batch if need be, waits for it, and returns the first failure or 0. */
int lvol_batch_wait(struct lvol_batch *batch);
/* These flush the base, or write to it (zeros, if `data` is NULL). An error fails the store. */
int lvol_flush(struct lvol_store *store, enum lvol_flush purpose);
int lvol_write_metadata(struct lvol_store *store, uint64_t offset, uint64_t length, void *data);
/*
 * Unless `rc` is 0, marks the store as failed and returns -EIO. A failed store changes nothing
 * until it is opened again. Any thread may call it.
 */
int lvol_fail_store(struct lvol_store *store, int rc, const char *what);
/* Does the same after a failed flush, when the base may have dropped writes. */
int lvol_fail_flush(struct lvol_store *store, int rc);

/*
 * copier.c. Copies between clusters through the store's buffer. The caller zeroes it and sets
 * `store`.
 */
struct lvol_copier {
    struct lvol_store *store;
    struct lvol_batch batch;
    uint32_t used, count;
    struct lvol_piece {
        uint64_t target;
        uint32_t bytes;
    } pieces[256];
};

/*
 * Copies what the map entry shows of these parts. Holes show `fetched`, which is a whole cluster,
 * or zeros if that is NULL. A failure shows at the finish.
 */
void lvol_copy_parts(struct lvol_copier *copier, uint32_t entry, uint32_t to_cluster,
                     const struct lvol_parts *parts, const char *fetched);
int lvol_copier_finish(struct lvol_copier *copier);

/* header.c */

/* Reads both superblocks, and keeps a valid one. -ENOENT means that the base holds no store. */
int lvol_read_super(struct lvol_store *store, struct error *error);
/* Writes copy 0 or 1 of the superblock, and does not flush. */
int lvol_write_super(struct lvol_store *store, unsigned copy);
/*
 * Reads the newest valid catalog. It sets the runs and store->catalog, but makes no layers. It
 * points `stored` at the whole catalog, in the store's buffer.
 */
int lvol_read_catalog(struct lvol_store *store, const struct lvol_catalog **stored,
                      struct error *error);
/* Reads both superblocks and catalogs again, and notes those that are not as they should be. */
void lvol_check_header(struct lvol_store *store, struct lvol_findings *findings);
/* Writes both superblocks and both catalogs again. */
int lvol_rewrite_header(struct lvol_store *store);
/*
 * Makes the catalog in memory durable, in both copies. If it is too long, the result is -EMLINK and
 * nothing is written.
 */
int lvol_commit(struct lvol_store *store);
/* Gives the store a new UUID, together with the catalog as it is in memory. Atomic. */
int lvol_commit_with_new_uuid(struct lvol_store *store);
uint32_t lvol_layers_max(const struct lvol_store *store);

/* catalog.c. The catalog's records and its tail. */
size_t lvol_catalog_bytes(const struct lvol_store *store);
void lvol_catalog_encode(const struct lvol_store *store, struct lvol_catalog *catalog);
/*
 * Returns the length of a catalog that was read, or 0 if that is impossible. `catalog` may be any
 * LVOL_REGION_BYTES_MAX bytes.
 */
size_t lvol_catalog_length(const struct lvol_store *store, const struct lvol_catalog *catalog);
bool lvol_catalog_is_whole(const struct lvol_catalog *catalog);
/* Copies the runs from a catalog that was read. Returns false if there are too many. */
bool lvol_catalog_load_runs(struct lvol_store *store, const struct lvol_catalog *stored);
/* Makes the layers. Returns 0 or -ENOMEM. */
int lvol_catalog_load(struct lvol_store *store, const struct lvol_catalog *catalog,
                      struct lvol_findings *findings);

/* areas.c. Where the log, the slots and the copies of the tables are. */
bool lvol_runs_are_valid(const struct lvol_store *store);
uint32_t lvol_area_sectors(const struct lvol_store *store, enum lvol_area area);
/* Returns how many sectors lie together from this one on, and 0 beyond the area's end. */
uint32_t lvol_area_locate(const struct lvol_store *store, enum lvol_area area, uint32_t sector,
                          uint64_t *offset);
/* Returns how many bytes a catalog may have. */
uint64_t lvol_catalog_room(const struct lvol_store *store);
/* Takes the runs' clusters out of the free space, from run `first` on. */
void lvol_areas_mark_used(struct lvol_store *store, uint32_t first);
/*
 * Enlarges the areas to suit the store's size, as far as there is room, and commits the catalog if
 * they have changed or with `commit_anyway`. The writer must be paused.
 */
int lvol_areas_provide(struct lvol_store *store, bool commit_anyway);

/* scan.c. Reads sectors of an area in order, through the buffer. `sector` is NULL if unreadable. */
typedef bool lvol_visit_fn(void *context, uint32_t number, struct lvol_sector *sector);
/* Calls `visit` for each sector from `first` up to `end`, or until it returns false. */
void lvol_scan(struct lvol_store *store, enum lvol_area area, uint32_t first, uint32_t end,
               lvol_visit_fn *visit, void *context);

/* table.c. The owner table and the slots. `table` is LVOL_OWNERS or LVOL_SLOTS. */
uint32_t lvol_table_sectors(const struct lvol_store *store, enum lvol_area table);
void lvol_table_encode(const struct lvol_store *store, enum lvol_area table, uint32_t number,
                       struct lvol_sector *sector);
/* Has the sectors from `first` up to `end` written by the next commit. */
void lvol_table_touch(struct lvol_store *store, enum lvol_area table, uint32_t first, uint32_t end);
void lvol_set_owner(struct lvol_store *store, uint32_t cluster, uint32_t layer, uint32_t index);
/* Makes what was set or touched durable, in both copies, and in any order. */
int lvol_table_commit(struct lvol_store *store, enum lvol_flush purpose);
/* Likewise for the owner table alone. */
int lvol_table_commit_owners(struct lvol_store *store, enum lvol_flush purpose);

/* bits.c */
int lvol_bits_grow(struct lvol_bits *bits, uint32_t count);
/* Returns the number of the lowest bit that is set, or UINT32_MAX. */
uint32_t lvol_bits_lowest(struct lvol_bits *bits);

static inline bool lvol_bits_has(const struct lvol_bits *bits, uint32_t number)
{
    return number / 64 < bits->word_count && bits->words[number / 64] & BIT(number % 64);
}

static inline void lvol_bits_set(struct lvol_bits *bits, uint32_t number)
{
    bits->words[number / 64] |= BIT(number % 64);
    bits->lowest_word = MIN(bits->lowest_word, number / 64);
}

static inline void lvol_bits_clear(struct lvol_bits *bits, uint32_t number)
{
    bits->words[number / 64] &= ~BIT(number % 64);
}

/* space.c. Unless noted, the caller is the writer or has paused it. */

/* Makes room in memory for more clusters than `old_count`. The new ones are free. */
int lvol_space_extend(struct lvol_store *store, uint32_t old_count, uint32_t cluster_count);
void lvol_space_free(struct lvol_store *store);
/*
 * Returns whether the store has a cluster for the layer, even if none can be taken at this moment.
 */
bool lvol_has_room(struct lvol *lvol);
/* Allocates a cluster for the layer's index. Returns 0 if none can be taken now. */
uint32_t lvol_take_cluster(struct lvol *lvol, uint32_t index);
/* Allocates the given cluster, which must be free. */
void lvol_take_this_cluster(struct lvol_store *store, uint32_t cluster);
/* Frees a cluster. `clear` says whether the worker is to discard or zero it later. */
void lvol_release_cluster(struct lvol_store *store, uint32_t cluster, enum lvol_clear clear);
/*
 * Counts again what thick volumes have reserved, and what quotas are charged. It must follow any
 * change of sizes, flags or owners that the writer did not make.
 */
void lvol_count_reserved(struct lvol_store *store);
/*
 * Discards or zeroes freed clusters, up to `bytes` but at least one, and returns whether there were
 * any. It needs the lock, and the writer must be running.
 */
bool lvol_clear_freed(struct lvol_store *store, uint64_t bytes);

/* slots.c. Unless noted, the writer must be paused. */

/* Returns how many slots a store of that many clusters should have. */
uint32_t lvol_slots_wanted(const struct lvol_store *store, uint32_t cluster_count);
/*
 * Reserves address space for that many slots, which take memory only once they are used. It needs
 * the control lock too.
 */
int lvol_slots_reserve(struct lvol_store *store, uint32_t cluster_count);
/*
 * Puts more slots to use. Returns 1 if it did, 0 at the limit, or a negative errno. The writer may
 * be running.
 */
int lvol_slots_extend(struct lvol_store *store);
/* Allocates a slot, or returns LVOL_NO_SLOT. The writer may call this too. */
uint32_t lvol_take_slot(struct lvol_store *store, uint32_t key, uint32_t under);
void lvol_release_slot(struct lvol_store *store, uint32_t number);
/* Sets what the next commit writes for the slot. The writer may be running. */
void lvol_store_slot(struct lvol_store *store, uint32_t number, int stored);
/*
 * Adds valid parts to one of the layer's clusters, for the next commit, and returns whether that
 * makes the cluster whole. If so, its slot may be cleared once that commit is done, and no sooner.
 * The writer may be running.
 */
bool lvol_store_parts(struct lvol *lvol, uint32_t index, uint32_t number,
                      const struct lvol_parts *parts);
bool lvol_has_mark(const struct lvol *lvol, uint32_t index);
/* Puts more slots to use if few are left. It is called before a batch of zero marks is set. */
void lvol_supply_marks(struct lvol_store *store);
/*
 * Makes sure that the layer has a slot for that mark. It returns false if no slot or memory can be
 * had.
 */
bool lvol_prepare_mark(struct lvol *lvol, uint32_t index);
/* Sets a prepared zero mark, for the next commit. The caller must update the map. */
void lvol_set_mark(struct lvol *lvol, uint32_t index);
/* Gives the layer a table of mark slots that covers `size`. Returns 0 or -ENOMEM. */
int lvol_marks_grow(struct lvol *lvol, uint64_t size);
void lvol_marks_release(struct lvol *lvol);

/* view.c. What a layer shows. */

/* Where a stretch of data is read from: a cluster, LVOL_HOLE or LVOL_ZEROS. */
struct lvol_source {
    uint32_t cluster;
    uint32_t end;        /* within the cluster, at most `to` */
    bool may_be_dropped; /* by a drive whose flush has failed, and would then show old data */
};

/*
 * Follows a map entry to the source of byte `from` of its cluster, and finds how far toward `to`
 * that source goes. Reactors may call it too.
 */
struct lvol_source lvol_resolve(const struct lvol_store *store, uint32_t entry, uint32_t from,
                                uint32_t to);
/* Returns whether damage has made it unknown if the layer shows this. Reactors may call it too. */
bool lvol_is_lost(const struct lvol *lvol, struct lvol_source source);
/* Returns the cluster that the layer itself has at `index`, or 0. The log must be empty. */
uint32_t lvol_own_cluster(const struct lvol *lvol, uint32_t index);
/* Returns the entry that the layer would have at `index` without a cluster of its own. */
uint32_t lvol_inherited(const struct lvol *lvol, uint32_t index);
/*
 * Gives the layer its own copy of the map's leaf for `index`, so that lvol_map_set() may change it.
 * Returns 0 or -ENOMEM. The writer must be paused.
 */
int lvol_own_leaf(struct lvol *lvol, uint32_t index);
/* Takes the entry of a cluster that the layer owns, and adds LVOL_IN_PLACE if it is writable. */
uint32_t lvol_own_entry(const struct lvol *lvol, uint32_t entry);
/*
 * Brings an entry in a leaf of its own up to date with what it inherits. It runs with the writer
 * paused.
 */
void lvol_inherit_again(struct lvol *lvol, uint32_t index);
/* Sets `marked` for the layer and its descendants, and clears it for all others. */
void lvol_mark_family(struct lvol *lvol);
/*
 * Brings the descendants' maps up to date with changes at these indexes. It runs with the writer
 * paused.
 */
void lvol_update_descendants(struct lvol *lvol, const uint32_t *indexes, uint32_t count);
/* Brings each layer's `plain_reads` and its neighbouring fields up to date. */
void lvol_publish_layers(struct lvol_store *store);

/* fill.c. Makes clusters whole and the layer's own, with the contents that they show now. */
#define LVOL_FILL_MAX 256
/*
 * With the writer running, which it pauses only for a part of the work. If any of the clusters
 * reach the layer's source, `fetched` has what the layer has shown of each, and otherwise it may be
 * NULL.
 */
int lvol_fill(struct lvol *lvol, const uint32_t *indexes, uint32_t count, const char *fetched);
/* Does the same for a caller that has paused the writer. */
int lvol_fill_paused(struct lvol *lvol, const uint32_t *indexes, uint32_t count,
                     const char *fetched);
/* Frees a slot by filling its cluster, and returns whether it did. The writer must be paused. */
bool lvol_fill_for_slots(struct lvol_store *store);

/* traffic.c */

/* Waits for the requests that are in flight at the base now. Later ones see the current maps. */
void lvol_quiesce(struct lvol_store *store);
/* Waits only until each reactor has left the code that it is running now. */
void lvol_barrier(void);

/* checkpoint.c */
/* Moves what the log's ended intents say into the tables. The writer may be running. */
int lvol_checkpoint(struct lvol_store *store);
/* Waits for first writes under way, holds new ones, and empties the log. */
int lvol_pause(struct lvol_store *store);
/* Follows each pause, even a failed one. Pauses do not nest. */
void lvol_resume(struct lvol_store *store);
/* Makes the log durably empty. The writer must be paused, and every intent checkpointed. */
int lvol_erase_log(struct lvol_store *store, uint32_t first_sector, uint32_t end_sector);

/* worker.c. The first six functions are called without the lock. */

/* The kinds of work that the store's worker thread can be asked for. */
enum lvol_want {
    LVOL_WANT_REPAIR = 1,
    LVOL_WANT_CHECKPOINT = 2,
    LVOL_WANT_CHECKPOINT_SOON = 4,
    LVOL_WANT_SUPPLIES = 8,
    LVOL_WANT_EMPTY_LOG = 16,
};

/* Asks the worker for that work, and wakes it. Any thread may call these two. */
void lvol_want(struct lvol_store *store, enum lvol_want want);
void lvol_wake_worker(struct lvol_store *store);
/* Takes the store's lock, in order of arrival. A task gives the control lock up while it waits. */
void lvol_lock(struct lvol_store *store);
int lvol_worker_start(struct lvol_store *store, struct error *error);
void lvol_worker_stop(struct lvol_store *store);
/*
 * Begins a change: it takes the lock and pauses the writer. If the store is read-only or has
 * failed, it returns an error and does not keep the lock.
 */
int lvol_begin(struct lvol_store *store, struct error *error);
/* Refuses as lvol_begin() would, but begins nothing. It is called without the lock. */
int lvol_check_changeable(struct lvol_store *store, struct error *error);
/* Ends a change: it resumes the writer, and then does as lvol_unlock(). */
int lvol_end(struct lvol_store *store, int rc, struct error *error);
/*
 * Releases the lock. If `rc` is a failure, it fills `error` unless that has a message already, and
 * returns the error's code.
 */
int lvol_unlock(struct lvol_store *store, int rc, struct error *error);

/* repair.c */

/*
 * Must come before any change or write. The first time, it repairs what a crash or damage has left.
 * It returns -EROFS for a read-only store, and -EIO for a failed one.
 */
int lvol_prepare_change(struct lvol_store *store);
/*
 * Compares sectors of an area with what they should hold, and has the next commit write those that
 * differ. With `findings`, it reports them too.
 */
void lvol_scrub(struct lvol_store *store, enum lvol_area area, uint32_t first, uint32_t end,
                struct lvol_findings *findings);

/* discard.c. Serves the requests that were sent to the worker, and says if there were any. */
bool lvol_serve_requests(struct lvol_store *store);

/* extents.c. It runs without the lock. */
int lvol_extent(struct bdev *bdev, struct bdev *snapshot, uint64_t offset,
                struct bdev_extent *extent);

/* layer.c */

/* Allocates a layer with an empty map, or returns NULL if there is no memory for it. */
struct lvol *lvol_layer_new(struct lvol_store *store, const struct lvol_record *record);
/* Frees a layer, but not the leaves that it shares with `parent` or `heir`. Both may be NULL. */
void lvol_layer_free(struct lvol *lvol, const struct lvol *parent, const struct lvol *heir);
struct lvol *lvol_layer_find(const struct lvol_store *store, uint32_t id);
void lvol_layer_insert(struct lvol *lvol);
void lvol_layer_remove(struct lvol *lvol);
void lvol_set_parent(struct lvol *lvol, struct lvol *parent);
enum lvol_clear lvol_clear_of(const struct lvol *lvol);
/* Returns the time in seconds since 1970. */
uint64_t lvol_now(void);
/* Registers the layer as a bdev. It needs the control lock. */
int lvol_register(struct lvol *lvol, struct error *error);
/* Fills in what bdev_register() needs of a bdev that shows this layer. */
int lvol_describe(const struct lvol *lvol, struct bdev *bdev, struct error *error);
void lvol_set_alias(struct lvol *lvol);
int lvol_check_name(const char *what, const char *name, struct error *error);
/* Checks that the store can give or promise this many clusters more. */
int lvol_check_space(const struct lvol_store *store, uint64_t clusters, struct error *error);
/*
 * Returns whether the daemon can take `bytes` more, and still have enough for what it must not
 * refuse.
 */
bool lvol_has_memory(uint64_t bytes);

/* volume.c. These run with the control lock. */
int lvol_check_free_name(const struct lvol_store *store, const char *name, struct error *error);
int lvol_check_writable(const struct lvol *lvol, const char *advice, struct error *error);

/* The rest of volume.c is for between lvol_begin() and lvol_end(). */

/*
 * Returns a layer with the next id, which is not in the catalog yet. With a `name` it is already
 * registered as a bdev, since that can fail; the claim on the stack keeps all but queries off it.
 * If the record has no UUID, it gets one.
 */
struct lvol *lvol_add_layer(struct lvol_store *store, struct lvol_record record, const char *name,
                            struct error *error);
/* Commits a layer from lvol_add_layer() to the catalog, or else frees it. `parent` may be NULL. */
int lvol_commit_new(struct lvol *lvol, struct lvol *parent);
/* Undoes lvol_add_layer(). `lender` is the layer whose leaves it has borrowed, if any. */
void lvol_abandon_layer(struct lvol *created, const struct lvol *lender);
/* Changes a record, and undoes that if the commit fails. */
int lvol_commit_record(struct lvol *lvol, const struct lvol_record *record);
/* Checks the space and grows the map, for a size that is no less than the volume's. */
int lvol_make_room(struct lvol *lvol, uint64_t size, struct error *error);
/* Makes new writes wait. The layer must then become read-only, or be thawed. */
void lvol_freeze(struct lvol *lvol);
void lvol_thaw(struct lvol *lvol);
/* Waits until the writes that were let through have ended, and are durable. */
int lvol_await_frozen(struct lvol_store *store);

/* snapshot.c. It too is for between lvol_begin() and lvol_end(). */

/*
 * Gives a layer an id that was never used, and lies between those of its parent and its children.
 * To that end it takes a snapshot and deletes it, so a crash does no harm.
 */
int lvol_renumber(struct lvol *lvol, uint32_t id, struct error *error);

/* merge.c. Unless noted, the writer must be paused. */

/* Hands some clusters of a hidden layer to its only child. Returns 1, or 0 if there are none. */
int lvol_merge_some(struct lvol_store *store);
/* Returns whether any hidden layer has clusters to hand down. The writer may be running. */
bool lvol_has_merges(const struct lvol_store *store);
/*
 * With the control lock too. Frees a layer that has left the catalog, and its clusters unless the
 * commit failed with `rc`. `parent` and `heir` are as for lvol_layer_free().
 */
int lvol_dispose(struct lvol *gone, const struct lvol *parent, const struct lvol *heir, int rc);
/*
 * Merges and drops all hidden layers that are no longer needed, however long it takes. It needs the
 * control lock too.
 */
int lvol_merge_all(struct lvol_store *store);
/*
 * Takes the place of lvol_end(), and merges and drops the hidden layers that are no longer needed.
 * It leaves a long merge to the worker, and needs the control lock too.
 */
int lvol_end_and_merge(struct lvol_store *store, struct error *error);

/* store.c. It runs with the control lock. */
int lvol_store_new(struct bdev *base, struct lvol_store **store, struct error *error);
/* Gives a store whose catalog is known all else that it needs in memory. Returns 0 or -ENOMEM. */
int lvol_store_alloc_state(struct lvol_store *store);
/* Lists the store, and registers its volumes. */
int lvol_store_publish(struct lvol_store *store, struct error *error);
int lvol_store_check_name(const char *name, struct error *error);

/*
 * load.c. Reads a store that is not open into memory, and reports damage in `findings`. It does not
 * list the store, nor decide whether it may be used. It needs the control lock.
 */
int lvol_load(struct lvol_store *store, struct lvol_findings *findings, struct error *error);
void lvol_note_damage(struct lvol_findings *findings, const char *format, ...) PRINTF(2);

/* load_tables.c. Fills the maps from the tables and the log. Returns 0 or -ENOMEM. */
int lvol_load_tables(struct lvol_store *store, struct lvol_findings *findings, uint64_t memory);

/* replay.c. Calls `apply` for each intent, of either log, that the tables lack and that holds. */
int lvol_replay(struct lvol_store *store, struct lvol_findings *findings,
                int (*apply)(void *context, struct lvol *lvol, const struct lvol_intent *intent),
                void *context);
/*
 * Writes the parts that only their hash vouches for again, before the tables get them. That a read
 * has found them does not show that they are on the drive: a cache may have kept what it failed to
 * write, or only one leg of a mirror may have them.
 */
int lvol_rewrite_replayed(struct lvol_store *store);
/* Frees what is kept of both logs. Once the drive's `is_erased`, the old memory log goes too. */
void lvol_forget_replayed(struct lvol_store *store, bool is_erased);

/* seal.c */
void lvol_seal(const struct lvol_store *store, uuid_t seal);
/* Returns -EPERM unless the store has this host's seal, and no guest could have made that. */
int lvol_check_seal(const struct lvol_store *store, struct error *error);

/*
 * signatures.c. Fills in what the base's signatures say that it holds, or "". A store whose
 * superblock has been read does not count itself. These two use the store's buffer.
 */
#define LVOL_WHAT_BYTES 80
int lvol_recognise(struct lvol_store *store, char what[LVOL_WHAT_BYTES], struct error *error);
/* Returns whether a catalog is left where a store has them. */
bool lvol_has_remains(struct lvol_store *store);

/* Any thread may call the rest. */

static inline uint64_t lvol_offset_of(const struct lvol_store *store, uint32_t cluster)
{
    return (uint64_t)cluster << store->layout.shift;
}

static inline struct lvol_parts lvol_all_parts(const struct lvol_store *store)
{
    return lvol_parts_range(0, BIT(store->layout.shift - store->part_shift));
}

static inline struct lvol_slot *lvol_slot_of(const struct lvol_store *store, uint32_t entry)
{
    return &load_acquire(&store->slots)[entry & LVOL_NUMBER_MASK];
}

/* Returns the cluster that an entry with data leads to first. */
static inline uint32_t lvol_cluster_of(const struct lvol_store *store, uint32_t entry)
{
    return entry & LVOL_PARTIAL ? lvol_slot_of(store, entry)->key : entry & LVOL_NUMBER_MASK;
}

static inline const struct lvol_map *lvol_map_of(const struct lvol *lvol)
{
    return lvol ? &lvol->map : NULL;
}

/* Loops over the entries with data in the layer's own leaves. Some may be ancestors' clusters. */
#define lvol_foreach_entry(lvol, index, entry)                                                     \
    lvol_map_foreach_own (&(lvol)->map, lvol_map_of((lvol)->parent), index, entry)

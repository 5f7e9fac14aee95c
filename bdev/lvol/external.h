/*
 * Lazy images. A chain of layers may end in an external layer: a hidden one with no clusters, which
 * stands for another bdev, the source. A hole in such a chain reads from the source.
 *
 * The source may be absent, slow or hung, and only its own volumes may feel that. So nobody waits
 * for it with the store's lock, in the writer, or with one of the store's fragments: a request goes
 * there from its own reactor, with a slot of the source's own pool.
 */
#pragma once

#include <semaphore.h>

#include "bdev/core/pool.h"
#include "bdev/lvol/request.h"

/* One read of a source, for a request. */
struct lvol_fetch {
    struct lvol_fragment fragment;
    struct lvol_external *external;
    uint64_t offset, renewals;
    bool is_out;      /* at the source */
    bool is_recalled; /* the source is going, so a cut-off is not the submitter's */
    LIST_ENTRY(lvol_fetch) link;
    char part[] __attribute__((aligned(LVOL_PAGE))); /* for a write, which does not cover it */
};

/* An external layer's source. It can outlive the layer, until its last read has ended. */
struct lvol_external {
    /* Any thread. */
    uint64_t size;
    struct lvol_source_id id;
    char name[LVOL_NAME_BYTES];
    enum lvol_source_state state;
    uint64_t checked_renewals;
    bool was_read; /* since its checker last looked */
    unsigned askers;

    /* Reactors may use these unless it is absent. */
    struct bdev_user user;
    const uint64_t *renewals;
    struct bdev_pool pool;
    LIST_HEAD(, lvol_fetch) fetches[REACTORS_MAX];

    /* The thread that checks it. */
    pthread_t checker;
    sem_t wake;
    bool stopping;
    uint64_t checks_wanted, checks_done;
    uint64_t whole_wanted; /* the latest of those for which a glance will not do */
    int check_status;

    /* With the control lock. */
    struct lvol_store *store; /* NULL once its layer has gone */
    char user_name[LVOL_NAME_BYTES + 32];
    unsigned holds;
    bool is_detaching;
    bool was_refused; /* its bdev was there, and could not be used */
    struct lvol_external *next_retired;
};

/* external.c. It runs with the control lock. */
/* It stands in for a volume's source while the map changes, and makes reads of holes wait. */
extern struct lvol_external lvol_switching;
int lvol_check_as_source(const struct lvol_store *store, const struct bdev *source,
                         struct error *error);
int lvol_check_source_fits(const struct lvol *lvol, const struct bdev *source, struct error *error);
/* Refuses what would take the volume from the clones in other stores. `doing` is as in "grow". */
int lvol_check_not_source(const struct lvol *lvol, const char *doing, struct error *error);
/* Gives a layer with LVOL_EXTERNAL its `own_external`. It returns 0 or -ENOMEM. */
int lvol_external_new(struct lvol *layer);
/* The layer is being freed. The next lvol_link_sources() lets go of its source. */
void lvol_external_retire(struct lvol *layer);
/* Opens and closes sources, and makes the graph's edges agree. It runs without the store's lock. */
void lvol_link_sources(struct lvol_store *store);

/* fetch.c */
/*
 * Reads its next stretch, or the part that it starts to write. It runs on the request's own
 * reactor.
 */
void lvol_fetch(struct bdev_io *io);
/*
 * Tells the source that the request no longer needs that part. It too runs on the request's
 * reactor.
 */
void lvol_fetch_end(struct bdev_io *io);
/*
 * Returns the part at this offset of the volume, if the request has fetched it. It runs on the
 * writer.
 */
const char *lvol_fetched_part(struct bdev_io *io, uint64_t offset);
/*
 * These run off the reactors. Stopping is for a source that is absent, and waits for the last read.
 */
void lvol_fetches_start(struct lvol_external *external);
void lvol_fetches_stop(struct lvol_external *external);
/*
 * Returns the source's state. One that has been renewed counts as being checked. The caller is a
 * reactor, or is counted in `askers`.
 */
enum lvol_source_state lvol_external_state(struct lvol_external *external);

/* fingerprint.c. These run off the reactors. */
int lvol_identify_source(struct bdev *source, struct lvol_source_id *id, struct error *error);
int lvol_checker_start(struct lvol_external *external);
void lvol_checker_stop(struct lvol_external *external);
enum lvol_scrutiny {
    LVOL_CHECK_GLANCE,
    LVOL_CHECK_WHOLE
};
/*
 * Has the volume's source checked now, and fails unless it is unchanged. It runs without either
 * lock.
 */
int lvol_check_source(struct lvol *lvol, enum lvol_scrutiny scrutiny, const struct job *job,
                      struct error *error);

/* Any thread may call the rest. */

/* Returns how much of the volume, from its start, shows a source where it has holes. */
static inline uint64_t lvol_external_bytes(const struct lvol *lvol)
{
    const struct lvol_external *external = load_acquire(&lvol->external);

    return external ? external->size : 0;
}

static inline bool lvol_is_external(const struct lvol *lvol, uint32_t entry, uint64_t offset)
{
    return entry == LVOL_HOLE && offset < lvol_external_bytes(lvol);
}

/* Returns whether an entry at `index` stands for anything but zeros. */
static inline bool lvol_shows_data(const struct lvol *lvol, uint32_t entry, uint32_t index)
{
    return entry >= LVOL_FIRST_CLUSTER ||
           lvol_is_external(lvol, entry, lvol_offset_of(lvol->store, index));
}

/* Returns whether some of what the layer shows at `index` may come from its source. */
static inline bool lvol_reaches_source(const struct lvol *lvol, uint32_t index)
{
    uint32_t entry = lvol_map_get(&lvol->map, index);

    while (entry & LVOL_PARTIAL)
        entry = load_acquire(&lvol_slot_of(lvol->store, entry)->under);
    return lvol_is_external(lvol, entry, lvol_offset_of(lvol->store, index));
}

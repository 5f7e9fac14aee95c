/*
 * What each volume may hold, given what was acknowledged, and the guests that use the volumes. Each
 * write fills its blocks with a stamp that is used once, and 0 stands for zeros.
 */
#pragma once

#include "bdev/lvol.h"
#include "tests/lvol/simulator/drive.h"

#define VOLUMES_MAX 7
#define BLOCKS_MAX 128
#define VERSIONS_MAX 12

/* What a block has held since it was last known to be durable, oldest first. */
struct history {
    unsigned count;
    struct version {
        uint32_t stamp;
        uint64_t acknowledged; /* when, or 0 */
    } versions[VERSIONS_MAX];
    bool busy; /* requests for one block never overlap, so their order is known */
};

enum presence {
    ABSENT,
    UNSURE, /* its creation or deletion has not been acknowledged */
    PRESENT,
};

struct volume {
    enum presence presence;
    struct lvol *lvol; /* NULL while guests must keep off */
    char name[16], next_name[16];
    unsigned blocks, next_blocks; /* the second of each pair may have replaced the first */
    bool read_only, thick;
    bool importing;        /* if the store says that it is not, all that was written is durable */
    struct volume *shadow; /* a snapshot that is being taken, and may catch new writes */
    unsigned requests;
    struct history history[BLOCKS_MAX];
};

extern struct volume volumes[VOLUMES_MAX];
/* Of all volumes in this life. It may be less than the drive's. */
extern uint32_t block_size;
/* The first broken promise of this run, or an empty string. */
extern char violation[256];
void violate(const char *format, ...) PRINTF(1);

/* Blocks from `from` on hold durable zeros. */
void model_clear(struct volume *volume, unsigned from);
/* Gives `copy` what `volume` holds now, and what its unfinished writes may make of it. */
void model_copy(struct volume *copy, const struct volume *volume);
/* The volume, whose contents are durable, may come to hold what `snapshot` does. */
void model_expect(struct volume *volume, const struct volume *snapshot);
/* Waits for a flush, and meanwhile plays the store's worker, whom it may need. */
int model_flush(struct lvol *lvol);
/*
 * Reads a volume that has no requests, and checks it. What it shows must be durable from then on.
 * Returns false, and learns nothing, if the drive crashed meanwhile.
 */
bool model_verify(struct volume *volume, struct lvol *lvol, bool power_was_cut);

/* While guests run, any turn of the reactor may start a request. */
void guests_start(void);
void guests_stop(void);
extern bool guests_run, guests_use_fua;
extern uint64_t guests_refused; /* for lack of space, in all runs */

/* A store and its layers in memory. bdev/lvol/internal.h has the rules for changing them. */
#pragma once

#include "bdev/core/bdev.h"
#include "bdev/lvol/format.h"
#include "bdev/lvol/map.h"

#define LVOL_FINDINGS_KEPT 32
#define LVOL_NO_SLOT UINT32_MAX

/* Of a lazy image's source. Requests wait in the first three. */
enum lvol_source_state {
    LVOL_SOURCE_ABSENT,
    LVOL_SOURCE_UNREADABLE,
    LVOL_SOURCE_CHECKING,
    LVOL_SOURCE_GOOD,
    LVOL_SOURCE_CHANGED,
};

/* A layer. Unless it is hidden, it is also a volume, and usually a bdev. */
struct lvol {
    /* Reactors read these. */
    struct lvol_store *store;
    struct lvol_map map;
    /*
     * A read or a write takes the fast path if its map entry, counted from LVOL_FIRST_CLUSTER, is
     * below this. So 0 turns the fast path off.
     */
    uint32_t plain_reads, plain_writes;
    uint32_t doubt_floor; /* the newest damaged layer of its chain, or 0 */
    bool is_frozen;       /* read-only or hidden */
    bool keeps_space;     /* it is thick and writable */
    bool waits_for_space; /* as its store's policy says, unless it is only being copied in */
    struct lvol_external *external; /* what its holes show, or NULL: bdev/lvol/external.h */
    struct bdev bdev;

    /* Changed with both the control lock and the store's. */
    struct lvol_record record;
    struct lvol *parent;
    unsigned children;
    struct lvol_external *own_external; /* with LVOL_EXTERNAL */

    /* With the control lock. */
    bool registered;
    struct lvol_mover *mover; /* see bdev/lvol/transit.h */
    bool is_held;             /* atomic: its migration has stopped, and is yet to be resolved */
    bool is_flattening;
    struct bdev *joined;       /* the source that it has an edge to */
    struct bdev_user importer; /* keeps all others off a partial image */

    /* The writer's. */
    uint32_t owned;           /* clusters */
    uint32_t last_index;      /* of the cluster that it got last */
    struct lvol_quota *quota; /* that it is charged to, or NULL: bdev/lvol/quota.h */
    bool is_at_quota; /* atomic: that had no cluster for it, when it was last counted or asked */
    /* Positions in the log, just past its last intent of each kind. */
    uint64_t noted_until;     /* atomic: one that may be only in the memory log */
    uint64_t relied_until;    /* one that its guest has been promised, or soon will be */
    uint64_t rewritten_until; /* one whose hash a second write has spoilt */

    /* With the store's lock. */
    uint32_t *mark_slots; /* for each LVOL_PARTS indexes: the slot of their zero marks, plus 1 */
    uint32_t mark_slot_room;
    uint32_t merge_index; /* how far a hidden layer has been handed down */
    bool marked;
    uint32_t *old_leaf; /* while it or an ancestor gets another parent */

    uint32_t held_writes; /* atomic: they wait for space */
};

/* What a map entry with LVOL_PARTIAL leads to, or a layer's zero marks. */
struct lvol_slot {
    struct lvol_parts bits; /* as they are in the table */
    uint32_t key;           /* the cluster, or which marks */
    union {
        uint32_t under; /* the map entry for the parts that it lacks */
        uint32_t layer; /* of marks */
        uint32_t next_free;
    };
    uint16_t overlay; /* from 1, while the log has intents for it. Reactors then ignore `bits` */
    uint8_t rewrites; /* the writer's: how often its last part was written again at once */
    enum __attribute__((packed)) {
        LVOL_SLOT_EMPTY,
        LVOL_SLOT_PARTS,
        LVOL_SLOT_MARKS,
    } stored; /* with the store's lock: what the table has */
};

/* The parts of a cluster that has intents in the log. */
struct lvol_overlay {
    struct lvol_parts readable;
    struct lvol_parts writable; /* those that no longer depend on their hash */
    uint64_t last_position;     /* of its newest intent, or 0 */
    uint32_t intents;
    uint32_t next_free;
};

/* Requests that one reactor has at the base, in two generations, so that one can be waited out. */
struct lvol_traffic {
    struct lvol_generation {
        uint64_t requests;
        struct event *drained;
    } generations[2];
    unsigned current;
    struct lvol_lane *lane; /* bdev/lvol/request.h */
} CACHE_ALIGNED;

struct lvol_findings {
    char store_name[LVOL_NAME_BYTES];
    uint32_t volumes;
    uint64_t damage_count;
    char damage[LVOL_FINDINGS_KEPT][160];
    uint32_t damaged_volume_count; /* those that may have lost data */
    char damaged_volumes[LVOL_FINDINGS_KEPT][LVOL_NAME_BYTES];
    uint32_t leaked_clusters;
    bool needs_salvage; /* the damage is of a kind that only a read-only store can bear */
    bool unreadable;    /* something is lost only if it cannot be read later or elsewhere */
    /* A power cut can leave these too. The first change to the store repairs them. */
    bool spare_super, spare_catalog;
    bool log_damaged;
    bool has_notes;    /* it depends on a memory log, until its first change */
    bool newer_format; /* it can be read, but not written */
};

/* One bit for each cluster, or for each block of a table. */
struct lvol_bits {
    uint64_t *words;
    uint32_t word_count;
    uint32_t lowest_word; /* all below it are zero */
};

struct lvol_store {
    /* Reactors read these. */
    struct bdev *base;
    struct lvol_layout layout;
    unsigned part_shift;
    bool flush_failed; /* the base may have dropped writes, so no later flush can vouch for them */
    bool failed;       /* what is on the drive is unknown, so no metadata may change */
    bool repaired;     /* since it was opened. No write goes to a volume before that */
    int wake_fd;
    struct lvol_slot *slots;
    struct lvol_overlay *overlays;
    struct lvol_owner *owners; /* for each cluster, as in the table; the lock's holder changes it */
    struct lvol_writer *writer;
    struct lvol_traffic traffic[REACTORS_MAX];

    /* For the worker, from any thread. */
    struct mailbox requests CACHE_ALIGNED;
    unsigned wanted; /* enum lvol_want */
    uint64_t no_space_errors;

    /* With the control lock. */
    struct bdev_user user CACHE_ALIGNED;
    char user_name[LVOL_NAME_BYTES + 16];
    bool read_only, salvaged, guessing;
    bool is_copy; /* it is being opened as one, so a memory log is its original's */
    bool probed;  /* nobody has asked for it on this bdev, or recorded it there */
    bool has_worker, stopping, is_closing;
    bool has_had_sources, has_refused_source;
    struct lvol_external *retired; /* their layers have gone */
    pthread_t worker;
    TAILQ_ENTRY(lvol_store) link;

    /* Changed with both locks, but for the catalog's fields that no method shows. */
    struct lvol_super super;
    struct lvol_catalog catalog;
    struct lvol **layers;      /* catalog.record_count of them, in order of id */
    struct lvol_quota *quotas; /* in order of their labels' values */
    uint32_t quota_count;

    /* The store's lock serves its callers in turn, so that a busy worker cannot keep it. */
    pthread_mutex_t mutex;
    pthread_cond_t turn_changed;
    uint64_t next_ticket, serving;

    /* With the store's lock. */
    uint64_t quotas_generation; /* the catalog's, when the layers were given their quotas */
    bool changed;               /* since it was opened */
    bool is_new_format;         /* on the drive */
    bool catalog_is_behind;     /* opening has found damage or dropped a layer */
    bool may_have_uncleared;
    bool has_held_writes_up; /* a pause has */
    bool has_flushed_as_failed;
    bool merge_failed;         /* so the worker does not try again */
    int bad_super, stale_copy; /* which copy needs repairing, or -1 */
    struct lvol_run runs[LVOL_RUNS_MAX];
    struct lvol_bits dirty[2]; /* the blocks of the owner table and of the slots to be written */
    uint32_t owner_room, slot_room; /* the sizes of `owners` and `slots` */
    uint32_t total_clusters, leaked_clusters, mark_slot_count;
    uint32_t new_parents;                /* counts the changes that can uncover a source again */
    struct lvol_replay *replayed;        /* the intents that counted when it was opened */
    struct lvol_memory_log *found_notes; /* likewise, until the tables have them */
    bool has_asked_for_notes;            /* for a memory log of its own */
    uint32_t log_sectors_used;           /* when it was opened */
    uint32_t next_victim;                /* the slot to free next, when there is no other */
    char *buffer;                        /* LVOL_BUFFER_BYTES, and a page */

    /* The writer's. */
    struct lvol_bits free, to_clear[2]; /* the latter: to be discarded, and to be zeroed */
    uint32_t free_clusters, reserved_clusters;
    uint32_t filling_clusters; /* taken for a copy, and given back if a write comes first */
    uint32_t first_free_slot, free_slots;
    bool has_intents; /* atomic: some are not checkpointed */
    bool is_full;     /* thin volumes can get no cluster */
};

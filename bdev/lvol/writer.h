/*
 * A store's writer: the one reactor that serves first writes, and whatever else needs a private
 * buffer or the order of others. Unless noted, these functions run on that reactor.
 *
 * A first write is copied, and sent to its cluster. At the same time an intent goes to the log,
 * with the hash of the parts that become valid. The write is acknowledged when both have ended, and
 * waits for no flush. After a crash an intent counts only if the parts have its hash:
 *
 *   A killed process  leaves both in the drive's cache, so the write is there.
 *   A power cut       may keep the intent and lose the data. The hash is then wrong, the parts stay
 *                     invalid, and nobody sees what the cluster held before.
 *
 * A second write would spoil that hash. So it waits for a checkpoint, which flushes the data and
 * enters the parts in the tables. They are then checkpointed, and any reactor may overwrite them.
 *
 * With a memory log (memory_log.h), both waits are spared until the guest flushes. A first write is
 * acknowledged when its data is written and noted, and a second write only marks the note.
 */
#pragma once

#include "bdev/lvol/memory_log.h"
#include "bdev/lvol/request.h"

#define LVOL_STEPS 128
#define LVOL_STAGE_BYTES (8 * MIB)
#define LVOL_STAGE_UNIT (16 * KIB)
#define LVOL_LOG_WRITE_BYTES (4 * LVOL_PAGE)
#define LVOL_SPARE_LEAVES 32
#define LVOL_SPARE_SLOTS 512

/* The piece of a request that lies in one cluster. Its offsets are within that cluster. */
struct lvol_step {
    struct bdev_io io;
    struct iovec iov;
    struct bdev_io *parent;
    struct lvol *lvol;
    uint64_t skip; /* where in the parent it starts */
    uint32_t index, cluster;
    uint32_t from, to;         /* the parent's bytes */
    uint32_t start, end;       /* the same, widened to whole blocks, and to whole new parts */
    uint32_t slot;             /* if it has new parts; otherwise LVOL_NO_SLOT */
    struct lvol_parts fresh;   /* those parts */
    struct lvol_parts again;   /* the pending parts that it overwrites */
    char *buffer;              /* holds `start` to `end` */
    struct lvol_entry *logged; /* its place in the log */
    unsigned holds;            /* for the data, and for the intent */
    int status;
    bool is_urgent; /* it must be durable, or at least on the drive, when it is acknowledged */
    bool contended; /* a request waits for its end */
    LIST_ENTRY(lvol_step) link;
};

/* An intent, from its entry into the log until it is checkpointed. */
struct lvol_entry {
    struct lvol_intent intent;
    uint64_t position, previous; /* the latter of the same cluster's intent before it, or 0 */
    struct lvol *lvol;
    struct lvol_step *step; /* NULL once that has ended */
    uint32_t slot;
    bool holds_step; /* until it is in the drive's log */
    bool failed;
};

/*
 * Positions count intents, and never go back. The intents from `checkpointed` up to `confirmed` are
 * in the drive's log.
 */
struct lvol_log {
    uint32_t room, capacity; /* of `entries` and the memory log, and of the drive's log */
    uint32_t promised;
    uint32_t used_sectors;                    /* of the drive's log, since it was erased */
    uint64_t origin;                          /* the position at that time */
    uint64_t checkpointed, appended;          /* atomic */
    uint64_t confirmed, sent, wanted, hashed; /* in rising order, up to `appended` */
    uint64_t pending_bytes;
    struct lvol_memory_log *memory; /* or NULL. It is set once, during a pause */
    bool has_pointer;               /* atomic: the drive's log points to the memory log */
    bool has_had_urgent;            /* since the origin */
    bool write_failed;
    struct bdev_io io;
    struct iovec iov;
    struct lvol_entry *entries;
};

struct lvol_writer {
    struct lvol_store *store;
    struct reactor *reactor;
    char *stage; /* LVOL_STAGE_BYTES for the steps, and then LVOL_LOG_WRITE_BYTES */

    bool is_ready; /* the store has been repaired, or never will be */
    bool paused;
    struct event *drained;
    bool is_woken;
    struct message wake;
    struct bdev_io_list waiting; /* for a step or a buffer, in turn */
    struct bdev_io_list blocked; /* by another step, a pause, a checkpoint or a lack of supplies */
    struct bdev_io_list flushes; /* waiting for their intents to be on the drive */
    bool needs_checkpoint;       /* one of those two lists does */

    LIST_HEAD(, lvol_step) writing, free_steps;
    unsigned touched_steps;
    bool staged[LVOL_STAGE_BYTES / LVOL_STAGE_UNIT];

    unsigned leaf_count;
    uint32_t *leaves[LVOL_SPARE_LEAVES];
    bool starved;       /* the worker could get no more leaves or slots */
    bool found_no_slot; /* the worker's */
    uint32_t first_free_overlay, touched_overlays;

    struct lvol_log log;
    struct lvol_step steps[LVOL_STEPS];
};

/* writer.c. These two are for other threads. */
int lvol_writer_start(struct lvol_store *store);
void lvol_writer_stop(struct lvol_store *store);
/* Takes a request that lvol_hand_over() has sent here. */
void lvol_writer_submit(struct bdev_io *io);
/* Lets the blocked requests try again. */
void lvol_writer_retry(struct lvol_writer *writer);
/* Asks for a checkpoint, after which the blocked requests try again. */
void lvol_writer_await_checkpoint(struct lvol_writer *writer);
/* Tells whoever is pausing the writer, if no step and no write of the log is under way. */
void lvol_writer_check_drained(struct lvol_writer *writer);
/* Has the log written and the waiting requests served, in the next turn. */
void lvol_writer_wake(struct lvol_writer *writer);
/* Takes back a step that has ended. */
void lvol_writer_end_step(struct lvol_step *step);

/* admission.c. This says whether a write can start, given the step's place. */
enum lvol_verdict {
    LVOL_GO,
    LVOL_BLOCKED,
    LVOL_ELSEWHERE, /* the request has a new `next`, or has failed */
};

/* Fits the step to its parts, and finds the new ones. It changes nothing else. */
enum lvol_verdict lvol_admit(struct lvol_writer *writer, struct lvol_step *step);
/* Follows at once. Gives the step its cluster, and a slot and room in the log if it needs them. */
void lvol_bind(struct lvol_writer *writer, struct lvol_step *step);

/* step.c */
void lvol_step_read(struct lvol_step *step);
void lvol_step_write(struct lvol_step *step);
/* Drops one of the step's two references, when its data or its intent has been written. */
void lvol_step_drop_hold(struct lvol_step *step, int status);

/* sync.c. Lets the waiting flushes try again, and sends what they want of the log. */
void lvol_sync_retry(struct lvol_writer *writer);

/* log.c. Returns whether there is room for the step's intent. */
bool lvol_log_admits(struct lvol_log *log, const struct lvol_step *step);
/*
 * Keeps a promise of room, and puts a hold on the step if it has to wait for the drive's log. With
 * `failed`, the step writes nothing, and its intent is empty.
 */
void lvol_log_append(struct lvol_writer *writer, struct lvol_step *step, bool failed);
/* Wants the intents below `end` in the drive's log. Returns false if they are too many for it. */
bool lvol_log_request(struct lvol_writer *writer, uint64_t end);
/* Sends what is wanted, unless a write of the log is under way. Its end sends the rest. */
void lvol_log_send(struct lvol_writer *writer);
/* Tells the log that the step has ended. */
void lvol_log_end_step(struct lvol_writer *writer, struct lvol_step *step);
/*
 * Returns whether the step may overwrite its `again` without a checkpoint. If it does so, it calls
 * lvol_log_note_rewrite() first.
 */
bool lvol_log_allows_rewrite(struct lvol_log *log, const struct lvol_overlay *overlay,
                             const struct lvol_step *step);
void lvol_log_note_rewrite(struct lvol_log *log, const struct lvol_overlay *overlay,
                           const struct lvol_step *step);
/* Starts the log anew. Every intent must be checkpointed, and the drive's log erased. */
void lvol_log_restart(struct lvol_log *log, uint32_t capacity);

/*
 * Returns whether the base is on a fabric, whose target can lose its cache in an outage and fail no
 * flush afterwards. Any thread may call it.
 */
static inline bool lvol_is_on_fabric(const struct lvol_store *store)
{
    return store->base->on_fabric || load_relaxed(&store->base->over_fabric);
}

static inline struct lvol_entry *lvol_log_entry(struct lvol_log *log, uint64_t position)
{
    return &log->entries[position % log->room];
}

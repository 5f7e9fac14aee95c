/*
 * A store's intents in memory that outlives the daemon: a file on tmpfs, beside the disks' sockets.
 *
 * A guest outlives the daemon but not the host, and after a power cut it expects only what it has
 * flushed. So a first write need not wait for the drive's log. It leaves a note here when its data
 * has been written, and its intent goes to the drive when the guest flushes (sync.c).
 *
 * The first intent after each pause does go to the drive at once, with a pointer to these notes.
 * They count only while that pointer is there. Whoever changes the store erases it first, so old
 * notes can never come back to life, and whoever finds it without the notes knows of the loss.
 */
#pragma once

#include "base/error.h"
#include "bdev/lvol/format.h"

#define LVOL_NOTES_MAX 16384
#define LVOL_MEMORY_LOG_MAGIC "RINGWAYM"
/* In a note's position: some of its parts were written again, so its hash proves nothing. */
#define LVOL_NOTE_REWRITTEN BIT(63)

struct lvol_note {
    struct lvol_intent intent;
    uint64_t position; /* stored last. Below the origin, the note is empty */
};

/* The next daemon reads this, and it may be of a later release. */
struct lvol_memory_log {
    char magic[LVOL_MAGIC_BYTES];
    uint32_t capacity;
    uint8_t is_needed;   /* the drive may point to it */
    uint8_t is_in_doubt; /* a flush has failed, so the drive may have lost what was noted */
    uint8_t reserved[2];
    struct lvol_log_pointer pointer;
    uint8_t reserved_too[8];
    struct lvol_note notes[];
};

_Static_assert(sizeof(struct lvol_memory_log) == 64 && sizeof(struct lvol_note) == 64, "a format");

/* memory_log.c. These may block, and are for any thread but a reactor. */

/*
 * Before any store is opened. Stores get memory logs if the folder is on tmpfs, since a reactor
 * must not wait for a page that is being written back. Removes those that no store needs.
 */
void lvol_memory_logs_start(const char *folder);
/*
 * Returns whether the pointer is of this host since it booted, so that its guests may still be
 * running.
 */
bool lvol_pointer_is_current(const struct lvol_log_pointer *pointer);
/* Returns a memory log with a new id and no notes, or NULL if there is none to be had. */
struct lvol_memory_log *lvol_memory_log_create(const uuid_t store, uint32_t capacity);
/*
 * Returns the one with the pointer's id, which a dead daemon or a failed store has left, or NULL.
 */
struct lvol_memory_log *lvol_memory_log_find(const uuid_t store,
                                             const struct lvol_log_pointer *pointer);
/* Closes `log`, which may be NULL. One that another daemon has open is not removed. */
void lvol_memory_log_close(const uuid_t store, struct lvol_memory_log *log, bool remove);
/* Sets `is_in_doubt` in all that were left for the store. */
void lvol_memory_logs_doubt(const uuid_t store);

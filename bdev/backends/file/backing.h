/*
 * Opens the file or kernel block device behind a bdev, safely. All of this runs off the reactors.
 */
#pragma once

#include <sys/stat.h>

#include "bdev/backends/file/identity.h"
#include "bdev/backends/file/lock.h"

struct backing {
    char *path;
    char identity[IDENTITY_BYTES]; /* may be empty */
    int fd;
    bool is_device;
    dev_t device; /* the device itself, or that of the file */
    ino_t inode;
    bool direct;
    bool on_fabric;
    bool needs_stable_pages; /* see bdev/backends/file/stable.h */
    uint64_t numa_nodes;
    uint32_t sector_bytes;          /* the unit of offsets, lengths and buffers in direct I/O */
    uint32_t physical_sector_bytes; /* 0 when unknown */
};

/* How long an open waits for a holder, which may be a dead daemon whose I/O is ending. */
extern __thread uint64_t backing_lock_timeout_ns;

/*
 * Opens a file or device, locks it against other processes and bdevs, and refuses it while it is
 * mounted. With an `identity`, it opens the device that has it, and `path` is only where to look
 * first.
 */
int backing_open(struct backing *backing, const char *path, const char *identity,
                 enum backing_access access, struct error *error);
/* Does as identity_matches(), for a backing that is open. */
bool backing_has_identity(const struct backing *backing, const char *identity);
/*
 * Opens the same file again, with other flags and without its locks. It returns the descriptor or a
 * negative errno.
 */
int backing_reopen(const struct backing *backing, int flags);
void backing_close(struct backing *backing);
int backing_size(const struct backing *backing, uint64_t *bytes, struct error *error);

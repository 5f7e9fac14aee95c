/*
 * Reads a bdev's LUKS header, runs a command on it (subprocess.h), and writes any change back. All
 * of this runs in a task, with the control lock and a claim on the bdev.
 */
#pragma once

#include "target/luks/subprocess.h"

struct luks_access {
    struct luks_command command; /* but for its title */
    /* Optional. The controller that the task has a claim on. */
    const char *controller;
    /* Optional. Refuses the bdev: before the command, and again before anything is written. */
    int (*check)(struct bdev *bdev, struct error *error);
    /* Optional. Prepares the bdev for a changed header, once that is there. */
    int (*make_room)(struct bdev *bdev, const struct luks_access *access,
                     const struct luks_geometry *geometry, struct error *error);
};

/*
 * A key may take long to derive, so the task gives up all its claims meanwhile, and must keep no
 * pointer to any object over this call. It then claims the bdev and the controller again, and
 * `*bdev` is that bdev as it is now. The reason is "busy" if its header has changed meanwhile.
 *
 * A crash or a power cut while a changed header is written leaves each key slot that is in both the
 * old and the new header usable.
 */
int luks_access(struct bdev **bdev, const struct luks_access *access, struct luks_outcome *outcome,
                struct error *error);
/* Does the same, and keeps only the geometry. */
int luks_access_keyless(struct bdev **bdev, const struct luks_access *access,
                        struct luks_geometry *geometry, struct error *error);

/* A copy of a bdev's start. */
struct luks_header {
    int fd;
    char *bytes;
    size_t length;
};

/* Reads `length` bytes. The header may be freed after a failure too. */
int luks_header_read(struct bdev *bdev, uint64_t length, struct luks_header *header,
                     struct error *error);
/* Makes the bdev's start equal to `header`, durably. */
int luks_header_write(struct bdev *bdev, const struct luks_header *header, uint64_t metadata_bytes,
                      struct error *error);
void luks_header_free(struct luks_header *header);

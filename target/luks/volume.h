/*
 * Encrypted volumes. Such a volume holds a LUKS device, and its record in the catalog names the key
 * file. The record alone makes it one: nothing that a guest writes to a volume is ever looked at.
 *
 * Disks serve its cover, a LUKS layer that is there only while they are, and that calls show as the
 * volume itself (bdev_shown()). Snapshots, exports and moves work below that, on ciphertext.
 *
 * All of this runs in a task, with the control lock, unless a function only describes.
 */
#pragma once

#include <jansson.h>

#include "bdev/lvol.h"

/*
 * Like bdev_find(), for a disk of `controller`: an encrypted volume is unlocked, and its cover is
 * returned. The task must keep no pointer to any object over this call (target/luks/header.h).
 */
struct bdev *find_bdev_to_serve(const char *name, const char *controller, struct error *error);

/* Like lvol_rollback(), but an encrypted volume keeps its header, and so its passphrases. */
int rollback_keeping_keys(struct lvol *lvol, struct lvol *snapshot, struct error *error);

/* Returns the size that a guest sees, which leaves an encrypted volume's header out. */
uint64_t bdev_shown_size(const struct bdev *bdev);
/* Describes a volume's encryption. It gives JSON's null for a plain volume. */
json_t *encryption_to_json(const struct lvol *lvol);
/* Does the reverse. `json` may be NULL. */
bool parse_encryption(json_t *json, struct lvol_encryption *encryption, struct error *error);

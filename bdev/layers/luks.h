/*
 * A layer that shows the plaintext of a LUKS device: aes-xts-plain64, with a volume key that the
 * caller has taken from the header (target/luks/). It keeps nothing but ciphertext in its base, and
 * gives the base none of a guest's memory.
 *
 * These functions need the control lock, and a claim on the stack of each bdev that they are given.
 */
#pragma once

#include "bdev/core/bdev.h"

#define LUKS_KEY_BYTES_MAX 64
#define LUKS_KEY_FILE_BYTES 200

extern const struct bdev_ops luks_ops;

/* What a header says of its data. */
struct luks_geometry {
    uint64_t offset;   /* of the data in the base */
    uint64_t first_iv; /* that of the first sector */
    uint32_t sector_bytes;
    uuid_t uuid;
};

/* The key of both halves of XTS. It belongs in memory from luks_secret_alloc(). */
struct luks_key {
    uint32_t length;
    uint8_t bytes[LUKS_KEY_BYTES_MAX];
};

/* What the layer only keeps, for its saved call, or may be told to change under load. */
struct luks_settings {
    char key_file[LUKS_KEY_FILE_BYTES];
    bool allow_discards;
};

struct luks_options {
    /* NULL makes a cover: the layer stands for its base, and goes when it has no user. */
    const char *name;
    uuid_t uuid;
    struct luks_geometry geometry;
    struct luks_settings settings;
};

/*
 * Returns zeroed memory that is wiped when it is freed. From the first call on, the process leaves
 * no core dump, and other processes of its user cannot read its memory. Reactors must not call it.
 */
void *luks_secret_alloc(size_t bytes) __attribute__((returns_nonnull));
void luks_secret_free(void *secret);

/* The layer keeps a copy of the key until bdev_remove() wipes it. */
int luks_create(struct bdev *base, const struct luks_options *options, const struct luks_key *key,
                struct bdev **created, struct error *error);
/* Returns any LUKS layer on `base`, or NULL. */
struct bdev *luks_on(const struct bdev *base);
/* Returns the cover of `base`, or NULL. */
struct bdev *luks_cover_of(const struct bdev *base);
/* Removes each cover that has no user, unless another task has claimed it. It runs in a task. */
void luks_close_idle_covers(void);

const struct luks_geometry *luks_geometry(const struct bdev *bdev);
const struct luks_settings *luks_settings(const struct bdev *bdev);
void luks_change_settings(struct bdev *bdev, const struct luks_settings *settings);

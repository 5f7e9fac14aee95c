#pragma once

#include <gcrypt.h>

#include "bdev/core/pool.h"
#include "bdev/layers/luks.h"

/* The splitter cuts up anything longer. */
#define LUKS_TRANSFER_BYTES (128 * KIB)

/* Buffers for ciphertext, of one size. */
struct luks_stock {
    struct bdev_pool pool;
    struct luks *luks;
    size_t buffer_bytes;
};

struct luks {
    /* Reactors read these. */
    struct bdev bdev;
    struct luks_geometry geometry;
    struct luks_stock small, large;
    gcry_cipher_hd_t ciphers[REACTORS_MAX]; /* one for each, since a cipher holds its IV */
    struct luks_settings settings;

    /* With the control lock. */
    struct bdev_user user;
    char user_name[NAME_BYTES + 16];
    LIST_ENTRY(luks) cover_link;
};

static inline struct luks *luks_of(const struct bdev *bdev)
{
    return container_of(bdev, struct luks, bdev);
}

/* request.c */

void luks_stocks_init(struct luks *luks);
void luks_stocks_free(struct luks *luks);
void luks_submit(struct bdev *bdev, struct bdev_io *io);

/* cipher.c */

/* After a failure, luks_ciphers_close() frees those that were opened. */
int luks_ciphers_open(struct luks *luks, const struct luks_key *key, struct error *error);
void luks_ciphers_close(struct luks *luks);
/*
 * These run on a reactor, and convert between a request's buffers and `ciphertext`, which is as
 * long. The first only reads the request's buffers. The second may overwrite `ciphertext`, and
 * copies none of it to them.
 */
void luks_encrypt(struct luks *luks, const struct bdev_io *io, char *ciphertext);
void luks_decrypt(struct luks *luks, const struct bdev_io *io, char *ciphertext);

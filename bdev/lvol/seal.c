/*
 * A guest with a raw disk can write a store onto it, with any names and UUIDs. The seal tells such
 * a store from one of ours: it is a hash of the host's id, which no guest knows. It covers the
 * height of the base too, since the first part of a split starts where the whole drive does.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/lvol/internal.h"

bool lvol_seal(const struct lvol_store *store, uuid_t seal)
{
    const char *secret = getenv("RINGWAY_HOST_ID");
    char line[128], text[512];

    if (!secret)
        secret = read_line("/etc/machine-id", line, sizeof(line)) == 0 ? line : "";
    snprintf(text, sizeof(text), "%u:%s", store->base->height, secret);
    uuid_generate_sha1(seal, store->super.uuid, text, strlen(text));
    return secret[0];
}

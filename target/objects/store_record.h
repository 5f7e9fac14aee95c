/*
 * What follows from the records of stores that are missing, or that the configuration file is yet
 * to open. A record holds a store to its bdev. Until that store is open, nothing else may take its
 * UUID, its name or its bdev. All of this runs with the control lock.
 */
#pragma once

#include <jansson.h>

#include "bdev/lvol.h"

/* Returns the name of any such store, or NULL. */
const char *awaited_store_name(void);
/*
 * Returns the parameters of a record that names this bdev or this store, or NULL. Either may be
 * NULL.
 */
json_t *find_store_record(const struct bdev *bdev, const char *store_name);
/* Returns whether a record's parameters name this bdev or this store. Either may be NULL. */
bool store_record_claims(const json_t *record, const struct bdev *bdev, const char *store_name);
/* Returns whether a record names the bdev, so that a probe must leave it alone. */
bool is_spoken_for(const struct bdev *bdev);

/* These return an errno. */
int refuse_for_record(const json_t *record, int code, const char *advice, struct error *error);
int check_store_name_unrecorded(const char *name, struct error *error);
/* This one checks the store that has been found on `bdev`. */
int check_unrecorded_elsewhere(const struct bdev *bdev, const struct lvol_label *label,
                               struct error *error);

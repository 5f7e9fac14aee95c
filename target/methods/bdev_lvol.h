/*
 * What the files of bdev_lvol_* methods share. All of this runs with the control lock. They return
 * NULL or false with `error` filled.
 */
#pragma once

#include "bdev/lvol.h"
#include "target/methods/kinds.h"
#include "target/methods/labels.h"

int claim_store(struct lvol_store *store, struct error *error);
/* Finds a store by exactly one of the two, and claims it. */
struct lvol_store *find_store(const char *uuid, const char *name, struct error *error);
/*
 * Finds the store of a method that takes its volumes away, from the parameters uuid or lvs_name,
 * and force.
 */
struct lvol_store *parse_store_to_remove(json_t *params, struct error *error);
struct lvol *find_volume(const char *name, struct error *error);
/* Returns the result of a method that has started a transfer into or out of this bdev. */
json_t *describe_transfer(struct job *job, const struct bdev *bdev);
/* Returns the method's name, or NULL for the default. */
const char *clear_method_name(enum lvol_clear clear);
bool parse_clear_method(const char *text, enum lvol_clear *clear, struct error *error);

/* bdev_lvol_retry.c. What every method that makes a volume, a snapshot or a clone takes. */
struct newcomer {
    const char *uuid;
    json_t *labels;
    bool exist_ok;
};

#define NEWCOMER_PARAMS(given)                                                                     \
    OPTIONAL("lvol_uuid", &(given).uuid), OPTIONAL("labels", &(given).labels),                     \
        OPTIONAL("exist_ok", &(given).exist_ok)

/* Gives the UUID or zeros, and merges the labels into those that are there. */
bool parse_newcomer(const struct newcomer *given, uuid_t uuid, struct labels *labels,
                    struct error *error);
/*
 * These three return an errno. If the call may be a repetition, this finds the volume that it made
 * before, or else NULL. It compares the name, the UUID and the labels, and the caller all else.
 */
int find_earlier(const struct lvol_store *store, const char *name, const struct newcomer *given,
                 struct lvol **earlier, struct error *error);
/* Returns -EEXIST unless `is_alike`. `what` is the thing that was compared. */
int check_alike(const struct lvol *earlier, bool is_alike, const char *what, struct error *error);
/* Refuses if a volume that is no bdev may be in a store all the same. `store_name` may be NULL. */
int check_surely_gone(const char *name, const char *store_name, struct error *error);

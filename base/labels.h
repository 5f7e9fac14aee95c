/*
 * Labels: the pairs of a key and a value by which an operator groups objects. Any thread may use
 * this.
 */
#pragma once

#include "base/error.h"

#define LABEL_KEY_BYTES 64    /* with the terminator */
#define LABEL_VALUE_BYTES 129 /* likewise */
/* For the operator's labels, each counted as "KEY=VALUE,". The rest is kept for Ringway's own. */
#define LABELS_GIVEN_BYTES 512
#define LABELS_BYTES 640
/* Keys that start like this are Ringway's marks on one object, and are not inherited. */
#define LABEL_OWN_PREFIX "ringway/"

struct label {
    char key[LABEL_KEY_BYTES], value[LABEL_VALUE_BYTES];
};

/* "KEY=VALUE,KEY=VALUE" in rising order of key, and then zeros. All zeros is no labels. */
struct labels {
    char text[LABELS_BYTES];
};

/* Reads one "KEY=VALUE". Returns 0 or -EINVAL. */
int label_parse(const char *text, struct label *label, struct error *error);

/* Gives a key this value, or with NULL removes it. After -EINVAL the labels are as they were. */
int labels_set(struct labels *labels, const char *key, const char *value, struct error *error);
/* Returns whether the key is there. If so, `found` is filled. */
bool labels_find(const struct labels *labels, const char *key, struct label *found);
/* Gives the label at `at`, which starts as 0, and moves that on. It returns false at the end. */
bool labels_next(const struct labels *labels, size_t *at, struct label *label);
/* Returns whether `labels` has each of `some`, with the same value. */
bool labels_include(const struct labels *labels, const struct labels *some);
/* Returns a copy of the labels without Ringway's own marks. */
struct labels labels_inherited(const struct labels *labels);
/*
 * Checks bytes that were read from a drive. Only labels that pass may be given to the functions
 * above.
 */
bool labels_are_valid(const struct labels *labels);

/*
 * Labels as the parameters and results of methods: an object of strings. Any thread may use this.
 */
#pragma once

#include <jansson.h>

#include "base/labels.h"

/* Merges `given`, which may be NULL, into the labels. A null value removes its key. */
bool parse_labels(json_t *given, struct labels *labels, struct error *error);
json_t *labels_to_json(const struct labels *labels);

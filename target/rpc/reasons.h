/* What an error means to a program. Any thread may use this. */
#pragma once

#include <jansson.h>

#include "base/error.h"

/* Returns an object with the error's stable `reason`, and the `remedy` for that. */
json_t *describe_reason(const struct error *error);
/*
 * Returns a JSON string, never NULL. A name or a path that is not UTF-8 has question marks in place
 * of those bytes.
 */
json_t *text_to_json(const char *text);

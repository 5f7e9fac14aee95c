/* The rule for the names of new objects. Any thread may use this. */
#pragma once

#include "base/error.h"

#define NAME_BYTES 128 /* with the terminator */

/* Refuses a name that breaks the rule. `what` says what is being named, such as "bdev". */
int name_check(const char *what, const char *name, struct error *error);

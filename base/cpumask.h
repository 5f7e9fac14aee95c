/* Sets of CPUs as operators write them: "0x3", "3", "[0,1]" or "[2-5]". Any thread may use this. */
#pragma once

#include <sched.h>

#include "base/error.h"

#define CPUMASK_TEXT_BYTES (2 + CPU_SETSIZE / 4 + 1)

/* Refuses an empty set. */
int cpumask_parse(const char *text, cpu_set_t *cpus, struct error *error);
/* Writes the set in hexadecimal, such as "0xe", and returns `text`. */
const char *cpumask_format(const cpu_set_t *cpus, char text[CPUMASK_TEXT_BYTES]);

/* Numbers and sizes, as they are typed on a command line. Any thread may use this. */
#pragma once

#include <stdint.h>

/* Unlike strtoull(), refuses signs and spaces. Returns the rest of the text, or NULL. */
const char *parse_digits(const char *text, uint64_t *value);
/* Parses a size such as 512, 4k or 1M. Returns -EINVAL for anything else. */
int parse_size(const char *text, uint64_t *bytes);

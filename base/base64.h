/* Base64 (RFC 4648), with padding and no line breaks. Any thread may use this. */
#pragma once

#include <sys/types.h>

#include "base/util.h"

static inline size_t base64_length(size_t bytes)
{
    return (bytes + 2) / 3 * 4;
}

/* Writes base64_length(bytes) characters, and no terminator. */
void base64_encode(const void *data, size_t bytes, char *text);
/* Returns the number of bytes, or -EINVAL when the text is malformed or does not fit. */
ssize_t base64_decode(const char *text, void *data, size_t room);

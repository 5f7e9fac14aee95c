/*
 * Follows the nesting of JSON text, a byte at a time, without parsing it. Any thread may use this.
 */
#pragma once

#include "base/util.h"

#define JSON_TEXT_BYTES_MAX (16 * MIB)
#define JSON_DEPTH_MAX 64

/* It starts as all zeros. */
struct scanner {
    int depth;
    bool in_string, escaped;
};

/* Returns whether the byte is outside every string, and is not one of its quotes. */
static inline bool scanner_step(struct scanner *scanner, char byte)
{
    if (scanner->in_string) {
        scanner->in_string = scanner->escaped || byte != '"';
        scanner->escaped = !scanner->escaped && byte == '\\';
        return false;
    }
    scanner->in_string = byte == '"';
    scanner->depth += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    return !scanner->in_string;
}

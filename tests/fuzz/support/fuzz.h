/* What every fuzz target has: a daemon's core on a manual reactor, with no sockets. One thread. */
#pragma once

#include "base/error.h"

/* A failed check is a finding. libFuzzer keeps the input. */
#define CHECK(x) (likely(x) ? (void)0 : check_failed(#x, __FILE__, __LINE__))
_Noreturn void check_failed(const char *expression, const char *file, int line);

struct input {
    const uint8_t *data;
    size_t left;
};

/* Each target defines this. All bdevs and controllers are deleted after it. */
void fuzz_one(struct input *input);

/* Past its end, an input gives zeros. Numbers are little-endian. */
uint64_t take_number(struct input *input, size_t bytes);
void take_bytes(struct input *input, void *to, size_t bytes);

void fuzz_turn(void);
/* Deletes every controller, bdev and group of limits. */
void fuzz_clear(void);

/* The path of a file in this process's own folder. It is valid until the next call. */
const char *fuzz_path(const char *name);
const char *fuzz_write_file(const char *name, const void *data, size_t bytes);

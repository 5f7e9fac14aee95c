/* One request, as the workload describes it to any driver. */
#pragma once

#include <stdint.h>

enum io_kind {
    IO_READ,
    IO_WRITE,
    IO_FLUSH,
    IO_KINDS,
};

struct io {
    uint64_t offset;
    uint64_t start_ticks;
    void *buffer;
    uint8_t kind; /* enum io_kind */
};

static inline const char *io_kind_name(enum io_kind kind)
{
    return kind == IO_READ ? "read" : kind == IO_WRITE ? "write" : "flush";
}

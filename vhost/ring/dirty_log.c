#include "vhost/ring/dirty_log.h"

#define PAGE_BYTES 4096

static void mark_pages(const struct dirty_log *log, uint64_t page, uint64_t last)
{
    /* The front end makes the log large enough. What lies beyond it is not being migrated. */
    while (page <= last && page / 8 < log->bytes) {
        unsigned count = MIN(8 - page % 8, last - page + 1);

        /* The release pairs with QEMU's exchange of the word, before it reads the page. */
        __atomic_fetch_or(&log->bits[page / 8], (BIT(count) - 1) << page % 8, __ATOMIC_RELEASE);
        page += count;
    }
}

void dirty_log_mark(const struct dirty_log *log, const struct guest_memory *memory,
                    const void *host, uint64_t bytes)
{
    for (unsigned i = 0; i < memory->count && bytes; i++) {
        const struct guest_region *region = &memory->regions[i];
        uint64_t offset = (uintptr_t)host - (uintptr_t)region->host;

        if (offset < region->size) {
            uint64_t address = region->guest_address + offset;

            mark_pages(log, address / PAGE_BYTES, (address + bytes - 1) / PAGE_BYTES);
            return;
        }
    }
}

/*
 * A region is a stretch of our address space. An extent is the pages behind one or more regions,
 * and is what gets pinned and mapped. It outlives the region that it was mapped through, since an
 * IOMMU holds on to pages, not to our addresses.
 */
#include "base/dma.h"

#include <fcntl.h>
#include <linux/kcmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/log.h"
#include "base/name.h"
#include "base/reactor.h"

/* Below this lie the interrupt window, firmware's reserved ranges and most devices' registers. */
#define LOWEST_ADDRESS (4 * GIB)

struct extent {
    int fd;                 /* -1: it cannot be shared */
    uint64_t offset, bytes; /* whole pages */
    uint64_t address;       /* 0: not mapped */
    int failure;            /* of the last try to map it */
    unsigned regions;
    TAILQ_ENTRY(extent) link;
};

struct region {
    char *start;
    size_t bytes;
    bool own;
    char owner[NAME_BYTES];
    struct extent *extent;
    TAILQ_ENTRY(region) link;
};

const struct dma_table *dma_table;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, region) regions = TAILQ_HEAD_INITIALIZER(regions); /* by start */
static TAILQ_HEAD(, extent) mapped = TAILQ_HEAD_INITIALIZER(mapped);   /* by address */
static struct dma_mapper iommu;

static size_t page_offset(const void *memory)
{
    return (uintptr_t)memory & (getpagesize() - 1);
}

static uint64_t address_of(const struct region *region)
{
    return region->extent->address + page_offset(region->start);
}

static struct dma_table *build_table(void)
{
    struct region *region;
    uint32_t count = 0;

    TAILQ_FOREACH (region, &regions, link)
        count += region->extent->address != 0;
    if (!count)
        return NULL;

    struct dma_table *table = must_alloc(sizeof(*table) + (count + 1) * sizeof(*table->entries));
    struct dma_entry *entry = table->entries;
    TAILQ_FOREACH (region, &regions, link) {
        uintptr_t start = (uintptr_t)region->start;

        if (region->extent->address)
            *entry++ = (struct dma_entry){start, start + region->bytes, address_of(region) - start};
    }
    *entry = (struct dma_entry){UINTPTR_MAX, UINTPTR_MAX};

    table->base = table->entries[0].start;
    while ((entry[-1].end - table->base) >> table->shift >= DMA_BUCKETS)
        table->shift++;
    for (uintptr_t bucket = 0, index = 0; bucket <= DMA_BUCKETS; bucket++) {
        while (table->entries[index].end <= table->base + (bucket << table->shift))
            index++;
        table->first[bucket] = index;
    }
    return table;
}

static void do_nothing(void *unused)
{
}

/* On return no reactor still sees the table from before. */
static void publish(const struct dma_table *table)
{
    const struct dma_table *old = dma_table;

    store_release(&dma_table, table);
    for (unsigned i = 0; old && i < reactor_count; i++)
        reactor_call(reactors[i], do_nothing, NULL);
    free((void *)old);
}

/* First fit. It keeps our address's place within a huge page, so the IOMMU can use such pages. */
static uint64_t find_room(uintptr_t memory, uint64_t bytes, uint64_t alignment)
{
    for (unsigned i = 0; i < iommu.range_count; i++) {
        uint64_t address = MAX(iommu.ranges[i].first, LOWEST_ADDRESS);
        uint64_t end = MIN(iommu.ranges[i].last, INT64_MAX) + 1;
        const struct extent *other;

        address += (memory - address) & (alignment - 1);
        TAILQ_FOREACH (other, &mapped, link) {
            if (other->address >= address + bytes)
                break;
            address = MAX(address, other->address + other->bytes);
            address += (memory - address) & (alignment - 1);
        }
        if (range_fits(address, bytes, end))
            return address;
    }
    return 0;
}

static int map_extent(struct extent *extent, char *memory)
{
    static const uint64_t alignments[] = {GIB, 2 * MIB, 1};
    uint64_t address = 0;
    struct extent *next;

    for (unsigned i = 0; !address && i < ARRAY_SIZE(alignments); i++)
        if (extent->bytes >= alignments[i])
            address = find_room((uintptr_t)memory, extent->bytes,
                                MAX(alignments[i], (uint64_t)getpagesize()));
    int rc = address ? iommu.map(memory, address, extent->bytes) : -EADDRNOTAVAIL;
    if (rc < 0)
        return rc;

    extent->address = address;
    TAILQ_FOREACH (next, &mapped, link)
        if (next->address > address)
            break;
    if (next)
        TAILQ_INSERT_BEFORE(next, extent, link);
    else
        TAILQ_INSERT_TAIL(&mapped, extent, link);
    return 0;
}

static void unmap_extent(struct extent *extent)
{
    int rc = iommu.unmap(extent->address, extent->bytes);

    /* The IOMMU refuses to map over what is left, so this cannot lead to a wrong transfer. */
    if (rc < 0)
        log_error("cannot unmap %lu bytes from the IOMMU: %s", extent->bytes, strerror(-rc));
    TAILQ_REMOVE(&mapped, extent, link);
    extent->address = 0;
}

static int explain(const struct region *region, struct error *error)
{
    int rc = region->extent->failure ?: -ENODEV;
    char cause[192];
    struct rlimit limit;

    if (rc == -ENOMEM && getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        snprintf(cause, sizeof(cause),
                 "memory is short, or the locked-memory limit of %llu KiB is too low (ulimit -l, "
                 "or LimitMEMLOCK= in a service)",
                 limit.rlim_cur / KIB);
    else
        snprintf(cause, sizeof(cause), "%s",
                 rc == -EADDRNOTAVAIL ? "the IOMMU's address space is full" : strerror(-rc));
    return fail(error, rc, "cannot map %llu KiB of %s memory for DMA: %s",
                region->extent->bytes / KIB, region->own ? "the process's own" : "guest", cause);
}

static void try_to_map(const struct region *region)
{
    struct extent *extent = region->extent;
    struct error error;

    if (!iommu.map || extent->address || extent->failure)
        return;
    extent->failure = map_extent(extent, region->start - page_offset(region->start));
    if (!extent->failure)
        return;
    explain(region, &error);
    if (region->own)
        log_limited(LOG_LEVEL_ERROR, "%s", error.text);
    else
        log_input("controller '%s': %s. This VM's I/O to NVMe drives is copied, which is slower",
                  region->owner, error.text);
}

/* Inode numbers of memory files can repeat, so only the very same open file counts. */
static struct extent *find_extent(int fd, uint64_t offset, uint64_t bytes)
{
    const struct region *region;
    pid_t self = getpid();

    TAILQ_FOREACH (region, &regions, link) {
        struct extent *extent = region->extent;

        if (extent->fd >= 0 && extent->offset == offset && extent->bytes == bytes &&
            syscall(SYS_kcmp, self, self, KCMP_FILE, fd, extent->fd) == 0)
            return extent;
    }
    return NULL;
}

void dma_register(void *memory, size_t bytes, int fd, uint64_t offset, const char *owner)
{
    struct region *region = must_alloc(sizeof(*region)), *next;
    uint64_t whole = align_up(page_offset(memory) + bytes, getpagesize());

    *region = (struct region){.start = memory, .bytes = bytes, .own = fd < 0};
    snprintf(region->owner, sizeof(region->owner), "%s", owner ?: "");
    offset -= page_offset(memory);

    pthread_mutex_lock(&lock);
    if (region->own || !(region->extent = find_extent(fd, offset, whole))) {
        region->extent = must_alloc(sizeof(*region->extent));
        *region->extent =
            (struct extent){region->own ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0), offset, whole};
    }
    region->extent->regions++;
    TAILQ_FOREACH (next, &regions, link)
        if ((uintptr_t)next->start > (uintptr_t)memory)
            break;
    if (next)
        TAILQ_INSERT_BEFORE(next, region, link);
    else
        TAILQ_INSERT_TAIL(&regions, region, link);
    try_to_map(region);
    if (region->extent->address)
        publish(build_table());
    pthread_mutex_unlock(&lock);
}

static struct region *find_region(const void *memory)
{
    struct region *region;

    TAILQ_FOREACH (region, &regions, link)
        if (region->start == memory)
            break;
    return region;
}

void dma_unregister(void *memory)
{
    pthread_mutex_lock(&lock);
    struct region *region = find_region(memory);

    if (region) {
        struct extent *extent = region->extent;

        TAILQ_REMOVE(&regions, region, link);
        if (extent->address)
            publish(build_table());
        if (--extent->regions == 0) {
            if (extent->address)
                unmap_extent(extent);
            close_fd(&extent->fd);
            free(extent);
        }
        free(region);
    }
    pthread_mutex_unlock(&lock);
}

void *dma_alloc(size_t bytes)
{
    void *memory = pages_alloc(bytes);

    if (memory)
        dma_register(memory, bytes, -1, 0, NULL);
    return memory;
}

void dma_free(void *memory, size_t bytes)
{
    dma_unregister(memory);
    pages_free(memory, bytes);
}

void dma_set_mapper(const struct dma_mapper *mapper)
{
    pthread_mutex_lock(&lock);
    if (!mapper) {
        publish(NULL);
        while (!TAILQ_EMPTY(&mapped))
            unmap_extent(TAILQ_FIRST(&mapped));
    }
    iommu = mapper ? *mapper : (struct dma_mapper){0};
    pthread_mutex_unlock(&lock);
}

int dma_map_all(struct error *error)
{
    struct region *region;
    int rc = 0;

    pthread_mutex_lock(&lock);
    TAILQ_FOREACH (region, &regions, link)
        region->extent->failure = 0;
    for (int own = 1; own >= 0 && rc == 0; own--)
        TAILQ_FOREACH (region, &regions, link) {
            if (region->own == own)
                try_to_map(region);
            if (region->own && !region->extent->address)
                rc = explain(region, error);
        }
    publish(build_table());
    pthread_mutex_unlock(&lock);
    return rc;
}

int dma_locate(const void *memory, uint64_t *address, struct error *error)
{
    pthread_mutex_lock(&lock);
    const struct region *region = find_region(memory);

    ASSERT(region);
    int rc = region->extent->address ? 0 : explain(region, error);
    *address = address_of(region);
    pthread_mutex_unlock(&lock);
    return rc;
}

#include "vhost/ring/mapping.h"

#include <linux/magic.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/reactor.h"

#define MAPPINGS_MAX 57344 /* Linux allows a process 65,530 by default */

/* A table that is never freed, since the signal handler reads it with no lock. */
struct mapping {
    char *start; /* NULL: not to be searched */
    size_t bytes;
    bool taken, lost;
};

static struct mapping mappings[MAPPINGS_MAX];
static size_t small_page_bytes;
static struct sigaction earlier_action;

uint64_t mapping_faults;

static bool cover(void *start, size_t bytes)
{
    return mmap(start, bytes, PROT_READ | PROT_WRITE,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

/*
 * Only the missing page is replaced, so that writes under way still read true data from the rest.
 * The kernel refuses to cut a hugepage mapping anywhere but at a page's edge, which finds its size.
 */
static bool cover_page(char *address)
{
    for (size_t bytes = small_page_bytes; bytes <= 16 * GIB; bytes *= 2) {
        if (cover(address - (uintptr_t)address % bytes, bytes))
            return true;
        if (errno != EINVAL)
            break;
    }
    return false;
}

static bool repair(char *address)
{
    for (unsigned i = 0; i < MAPPINGS_MAX; i++) {
        struct mapping *mapping = &mappings[i];
        char *start = load_acquire(&mapping->start);
        size_t bytes = load_acquire(&mapping->bytes);

        /* The second look at `start` rules out a slot that was reused in between. */
        if (!start || (uintptr_t)address - (uintptr_t)start >= bytes ||
            start != load_acquire(&mapping->start))
            continue;
        store_relaxed(&mapping->lost, true);
        __atomic_fetch_add(&mapping_faults, 1, __ATOMIC_RELEASE);
        return cover_page(address) || cover(start, bytes);
    }
    return false;
}

static void on_bus_error(int signal_number, siginfo_t *info, void *context)
{
    int saved_errno = errno;

    /* A fault that is not ours happens again on return, and takes its usual course. */
    if (info->si_code <= 0 || !repair(info->si_addr)) {
        sigaction(SIGBUS, &earlier_action, NULL);
        if (info->si_code <= 0)
            raise(SIGBUS);
    }
    errno = saved_errno;
}

void mapping_guard_install(void)
{
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};

    small_page_bytes = sysconf(_SC_PAGESIZE);
    sigaction(SIGBUS, &action, &earlier_action);
}

static char *enroll(struct mapping **enrolled, char *start, size_t bytes, struct error *error)
{
    if (start == MAP_FAILED) {
        error_format(error, last_errno(), "cannot map %zu bytes of shared memory", bytes);
        return NULL;
    }
    /* A core dump of the daemon must not hold its guests' data. */
    madvise(start, bytes, MADV_DONTDUMP);
    for (unsigned i = 0; i < MAPPINGS_MAX; i++) {
        struct mapping *mapping = &mappings[i];

        if (load_relaxed(&mapping->taken) ||
            __atomic_exchange_n(&mapping->taken, true, __ATOMIC_ACQUIRE))
            continue;
        store_relaxed(&mapping->lost, false);
        store_release(&mapping->bytes, bytes);
        store_release(&mapping->start, start);
        *enrolled = mapping;
        return start;
    }
    munmap(start, bytes);
    error_format(error, -ENOSPC, "the limit of %d shared mappings is reached", MAPPINGS_MAX);
    return NULL;
}

void *mapping_of_file(struct mapping **mapping, int fd, uint64_t offset, uint64_t bytes,
                      struct error *error)
{
    struct statfs file_system;
    struct stat file;

    if (fstat(fd, &file) < 0 || fstatfs(fd, &file_system) < 0) {
        error_format(error, last_errno(), "cannot inspect a shared memory file");
        return NULL;
    }
    if (!range_fits(offset, bytes, file.st_size)) {
        error_format(error, -EINVAL, "%lu bytes at %lu are outside a memory file of %ld bytes",
                     bytes, offset, file.st_size);
        return NULL;
    }

    uint64_t page = file_system.f_type == HUGETLBFS_MAGIC ? (uint64_t)file_system.f_bsize
                                                          : (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t first = align_down(offset, page), length = align_up(offset + bytes, page) - first;
    char *start = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, first);

    return enroll(mapping, start, length, error) ? start + (offset - first) : NULL;
}

void *mapping_of_mapping(struct mapping **mapping, void *shared, size_t bytes, struct error *error)
{
    /* An old size of 0 makes a second mapping. */
    return enroll(mapping, mremap(shared, 0, bytes, MREMAP_MAYMOVE), bytes, error);
}

void mapping_free(struct mapping *mapping)
{
    if (!mapping)
        return;
    ASSERT(!reactor_self || !reactor_self->thread);

    char *start = mapping->start;
    store_release(&mapping->start, NULL);
    munmap(start, mapping->bytes);
    store_release(&mapping->taken, false);
}

bool mapping_is_lost(const struct mapping *mapping)
{
    return mapping && load_relaxed(&mapping->lost);
}

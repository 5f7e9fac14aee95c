#include "base/fd_deps.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/log.h"

/* One for each connection and each disk of a controller. Only what is used takes memory. */
#define FD_DEPS_MAX (1 << 20)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Death can come between any two stores, so an entry never moves, and its group is set last. */
static struct {
    unsigned end;
    struct fd_dep deps[FD_DEPS_MAX];
} * table;

int fd_deps_start(void)
{
    void *pages = mmap(NULL, sizeof(*table), PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    if (pages == MAP_FAILED)
        return last_errno();
    /* A core dump would allocate all of it. */
    madvise(pages, sizeof(*table), MADV_DONTDUMP);
    table = pages;
    return 0;
}

void fd_dep_add(const void *group, enum fd_dep_kind kind, int fd)
{
    unsigned place = 0;

    if (!table)
        return;
    pthread_mutex_lock(&lock);
    while (place < table->end && table->deps[place].group)
        place++;
    if (place < FD_DEPS_MAX) {
        table->end = MAX(table->end, place + 1);
        table->deps[place].fd = fd;
        table->deps[place].kind = kind;
        store_release(&table->deps[place].group, group);
    } else {
        log_limited(LOG_LEVEL_ERROR,
                    "with over %d disks and connections, a crash lets a VM go before its I/O ends",
                    FD_DEPS_MAX);
    }
    pthread_mutex_unlock(&lock);
}

void fd_dep_remove(const void *group, enum fd_dep_kind kind, int fd)
{
    if (!table)
        return;
    pthread_mutex_lock(&lock);
    for (struct fd_dep *dep = table->deps; dep < table->deps + table->end; dep++)
        if (dep->group == group && dep->kind == kind && dep->fd == fd) {
            store_release(&dep->group, NULL);
            break;
        }
    pthread_mutex_unlock(&lock);
}

static int compare_groups(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const struct fd_dep *)a)->group;
    uintptr_t second = (uintptr_t)((const struct fd_dep *)b)->group;

    return (first < second) - (first > second); /* the vacant come last */
}

unsigned fd_deps_collect(const struct fd_dep **deps)
{
    unsigned count = 0;

    qsort(table->deps, table->end, sizeof(struct fd_dep), compare_groups);
    while (count < table->end && table->deps[count].group)
        count++;
    *deps = table->deps;
    return count;
}

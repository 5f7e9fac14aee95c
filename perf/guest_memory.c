#include "perf/guest_memory.h"

#include <linux/memfd.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"

/* SPDK takes only regions of whole hugepages, whatever backs them. */
#define REGION_ALIGNMENT (2UL << 20)

int guest_memory_create(struct guest_memory *memory, size_t size, bool hugepages,
                        struct error *error)
{
    void *base = MAP_FAILED;

    size = align_up(size, REGION_ALIGNMENT);
    int fd = memfd_create("guest", MFD_CLOEXEC | (hugepages ? MFD_HUGETLB | MFD_HUGE_2MB : 0));
    if (fd >= 0 && ftruncate(fd, size) == 0)
        base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) {
        int rc = fail(error, last_errno(), "cannot get %zu MiB of guest memory: %s%s", size >> 20,
                      strerror(errno), hugepages ? "; is vm.nr_hugepages high enough?" : "");
        if (fd >= 0)
            close(fd);
        return rc;
    }
    *memory = (struct guest_memory){base, size, fd};
    return 0;
}

void guest_memory_destroy(struct guest_memory *memory)
{
    if (!memory->base)
        return;
    munmap(memory->base, memory->size);
    close(memory->fd);
    memory->base = NULL;
}

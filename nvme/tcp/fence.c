#include "nvme/tcp/fence.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "nvme/tcp/association.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char path[PATH_MAX]; /* "" in a program that has no successor */
static uint32_t noted_ms;
static uint64_t end_ns;

void nvme_tcp_fence_start(const char *stem, const char *separator)
{
    char line[16];

    snprintf(path, sizeof(path), "%s%s.nvme-tcp", stem, separator);
    if (read_line(path, line, sizeof(line)) < 0)
        return;
    noted_ms = MIN(strtoul(line, NULL, 10), NVME_TCP_SETTLE_MS_MAX);
    end_ns = clock_ns() + noted_ms * NS_PER_MS;
}

void nvme_tcp_fence_stop(void)
{
    if (noted_ms && clock_ns() >= end_ns)
        unlink(path);
}

/* One write of a fixed length, so that a kill leaves the old time or the new. */
static int note(uint32_t settle_ms, struct error *error)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600), rc = 0;

    if (fd < 0 || dprintf(fd, "%010u\n", settle_ms) < 0)
        rc = fail(error, last_errno(),
                  "cannot write '%.300s', which guards NVMe/TCP targets across a crash", path);
    else
        noted_ms = settle_ms;
    close_fd(&fd);
    return rc;
}

int nvme_tcp_fence_cover(uint32_t settle_ms, uint64_t *open_ns, struct error *error)
{
    pthread_mutex_lock(&lock);
    int rc = *path && settle_ms > noted_ms ? note(settle_ms, error) : 0;
    pthread_mutex_unlock(&lock);

    /* A crash of the host may have taken the file along. The clock began at the boot. */
    *open_ns = MAX(end_ns, settle_ms * NS_PER_MS);
    return rc;
}

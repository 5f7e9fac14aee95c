#include "bdev/backends/file/inspection.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "base/clock.h"
#include "bdev/backends/file/sysfs.h"

#define PERIOD_NS (1500 * NS_PER_MS) /* every other round of the judging */
/* A look that has not begun by then is behind ones that hang. */
#define QUEUE_TIMEOUT_NS (500 * NS_PER_MS)
#define STARTS_AT_ONCE 32
#define ROOM_BYTES MIB

struct inspection {
    /* Fixed. */
    char *path;
    bool is_device;
    dev_t device;
    ino_t inode;

    /* With the lock. The first two are also fixed while it is looked at. */
    uint64_t bytes;
    bool measure_room;
    enum {
        RESTING,
        QUEUED,
        LOOKED_AT
    } state;
    uint64_t state_ns;
    bool abandoned;
    struct bdev_finding seen;
    struct bdev_finding lasting; /* a write can make a file as long again, but not whole */
    TAILQ_ENTRY(inspection) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queued = PTHREAD_COND_INITIALIZER;
static TAILQ_HEAD(, inspection) queue = TAILQ_HEAD_INITIALIZER(queue);
static unsigned inspectors, resting_inspectors;

static void check_size(const struct inspection *inspection, uint64_t bytes,
                       struct bdev_finding *finding)
{
    if (bytes < inspection->bytes)
        bdev_finding_raise(finding, BDEV_FAILED, "truncated",
                           "'%.160s' has been cut from %lu to %lu bytes", inspection->path,
                           inspection->bytes, bytes);
}

/* Its name may pass to another drive, which the identity allows for. Its number stays ours. */
static void look_at_device(const struct inspection *inspection, struct bdev_finding *finding)
{
    char folder[DEVICE_FOLDER_BYTES], path[PATH_MAX], sectors[32];

    snprintf(path, sizeof(path), "%s/size", device_folder(inspection->device, folder));
    int rc = read_line(path, sectors, sizeof(sectors));
    if (rc == -ENOENT || (rc == 0 && strcmp(sectors, "0") == 0))
        bdev_finding_raise(finding, BDEV_MISSING, "device_gone", "the device '%.160s' has gone",
                           inspection->path);
    else if (rc == 0)
        check_size(inspection, strtoull(sectors, NULL, 10) * 512, finding);
}

static void look_at_file(const struct inspection *inspection, struct bdev_finding *finding)
{
    struct statvfs space;
    struct stat file;

    if (stat(inspection->path, &file) < 0) {
        if (errno == ENOENT || errno == ENOTDIR || errno == ESTALE)
            bdev_finding_raise(finding, BDEV_MISSING, "deleted",
                               "'%.160s' has been deleted or moved, and a restart will not find it",
                               inspection->path);
    } else if (file.st_dev != inspection->device || file.st_ino != inspection->inode) {
        bdev_finding_raise(finding, BDEV_MISSING, "replaced",
                           "'%.160s' is now another file, which a restart would serve instead",
                           inspection->path);
    } else {
        check_size(inspection, file.st_size, finding);
        if (inspection->measure_room && statvfs(inspection->path, &space) == 0)
            finding->room =
                space.f_bavail * space.f_frsize < ROOM_BYTES ? BDEV_ROOM_NONE : BDEV_ROOM_SOME;
    }
}

static void destroy(struct inspection *inspection)
{
    free(inspection->path);
    free(inspection);
}

/* With the lock, which it gives up meanwhile. */
static void look(struct inspection *inspection)
{
    struct bdev_finding finding = {0};

    TAILQ_REMOVE(&queue, inspection, link);
    inspection->state = LOOKED_AT;
    pthread_mutex_unlock(&lock);
    (inspection->is_device ? look_at_device : look_at_file)(inspection, &finding);
    pthread_mutex_lock(&lock);
    inspection->state = RESTING;
    inspection->seen = finding;
    if (finding.status == BDEV_FAILED && !inspection->is_device)
        inspection->lasting = finding;
    if (inspection->abandoned)
        destroy(inspection);
}

static void *inspector_main(void *unused)
{
    pthread_setname_np(pthread_self(), "inspector");
    pthread_mutex_lock(&lock);
    while (!TAILQ_EMPTY(&queue) || !resting_inspectors) {
        if (TAILQ_EMPTY(&queue)) {
            resting_inspectors++;
            pthread_cond_wait(&queued, &lock);
            resting_inspectors--;
        } else {
            /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it misses that look() takes it out */
            look(TAILQ_FIRST(&queue));
        }
    }
    inspectors--;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void add_inspector(uint64_t now)
{
    static uint64_t burst_ns;
    static unsigned burst;
    pthread_t thread;

    if (now > burst_ns + QUEUE_TIMEOUT_NS) {
        burst_ns = now;
        burst = 0;
    }
    if (burst++ < STARTS_AT_ONCE && pthread_create(&thread, NULL, inspector_main, NULL) == 0) {
        pthread_detach(thread);
        inspectors++;
    }
}

void inspection_report(struct inspection *inspection, uint64_t bytes, bool measure_room,
                       struct bdev_finding *finding)
{
    pthread_mutex_lock(&lock);
    uint64_t now = clock_ns(), age_ns = now - inspection->state_ns;

    *finding = inspection->seen.status < inspection->lasting.status ? inspection->lasting
                                                                    : inspection->seen;
    if (inspection->state == RESTING && age_ns > PERIOD_NS) {
        inspection->state = QUEUED;
        inspection->state_ns = now;
        inspection->bytes = bytes;
        inspection->measure_room = measure_room;
        TAILQ_INSERT_TAIL(&queue, inspection, link);
        pthread_cond_signal(&queued);
    } else if (inspection->state == QUEUED && age_ns > QUEUE_TIMEOUT_NS) {
        add_inspector(now);
    } else if (inspection->state == LOOKED_AT && age_ns > BDEV_HUNG_S * NS_PER_S) {
        bdev_finding_raise(finding, BDEV_HUNG, "no_answer",
                           "the file system of '%.160s' has not answered for %d s",
                           inspection->path, BDEV_HUNG_S);
    }
    pthread_mutex_unlock(&lock);
}

struct inspection *inspection_new(const struct backing *backing)
{
    struct inspection *inspection = must_alloc(sizeof(*inspection));

    *inspection = (struct inspection){must_strdup(backing->path), backing->is_device,
                                      backing->device, backing->inode};
    pthread_mutex_lock(&lock);
    if (!inspectors)
        add_inspector(clock_ns());
    pthread_mutex_unlock(&lock);
    return inspection;
}

void inspection_free(struct inspection *inspection)
{
    pthread_mutex_lock(&lock);
    if (inspection->state == QUEUED)
        TAILQ_REMOVE(&queue, inspection, link);
    if (inspection->state == LOOKED_AT)
        inspection->abandoned = true;
    else
        destroy(inspection);
    pthread_mutex_unlock(&lock);
}

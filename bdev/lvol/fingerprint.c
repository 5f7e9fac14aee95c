/*
 * Notices that a lazy image's source has changed. Reading all of it would defeat its purpose, so it
 * is known by its size, by samples of its contents, and by its back end's stamp. A whole check
 * reads all the samples. A glance reads two, and so can follow each step of an inflate.
 */
#include <poll.h>
#include <time.h>

#include "base/clock.h"
#include "base/control.h"
#include "base/dma.h"
#include "base/log.h"
#include "bdev/jobs/job.h"
#include "bdev/lvol/external.h"

/* These three are part of the format. The start has the partition table and most superblocks. */
#define SAMPLE_BYTES (64 * KIB)
#define SAMPLES 256UL
#define FIRST_SAMPLES 64

#define SAMPLES_AT_ONCE 32
#define TIMEOUT_NS (10 * NS_PER_S)
/* For a source that is being read, and gives no other sign. */
#define PERIOD_NS (300 * NS_PER_S)
#define JOB_POLL_MS_MAX 10

/* After the first ones they are evenly spread, and the last is the source's end. */
static uint64_t sample_offset(uint64_t size, unsigned number)
{
    uint64_t spare = MAX(howmany(size, SAMPLE_BYTES), SAMPLES) - SAMPLES;
    uint64_t beyond = MAX(number + 1, FIRST_SAMPLES) - FIRST_SAMPLES;

    return (number + spare * beyond / (SAMPLES - FIRST_SAMPLES)) * SAMPLE_BYTES;
}

static unsigned sample_count(uint64_t size)
{
    return MIN(howmany(size, SAMPLE_BYTES), SAMPLES);
}

static uint64_t sample_bytes(uint64_t size, unsigned number)
{
    return MIN(SAMPLE_BYTES, size - sample_offset(size, number));
}

static void add_sample(struct lvol_batch *batch, uint64_t size, unsigned number, char *buffer)
{
    lvol_batch_add(batch, BDEV_READ, sample_offset(size, number), sample_bytes(size, number),
                   buffer);
}

static uint64_t hash_sample(uint64_t seed, uint64_t size, unsigned number, const char *data)
{
    return lvol_hash_parts(seed, data, sample_bytes(size, number), __builtin_ctz(LVOL_SECTOR));
}

struct fingerprint {
    uint64_t all, each[SAMPLES];
};

static int take_fingerprint(struct lvol_batch *batch, uint64_t size, struct fingerprint *hashes)
{
    char *buffer = dma_alloc(SAMPLES_AT_ONCE * SAMPLE_BYTES);
    int rc = buffer ? 0 : -ENOMEM;

    hashes->all = 0;
    for (unsigned first = 0; rc == 0 && first < sample_count(size); first += SAMPLES_AT_ONCE) {
        unsigned count = MIN(sample_count(size) - first, SAMPLES_AT_ONCE);

        for (unsigned i = 0; i < count; i++)
            add_sample(batch, size, first + i, buffer + i * SAMPLE_BYTES);
        rc = lvol_batch_wait(batch);
        for (unsigned i = 0; rc == 0 && i < count; i++) {
            hashes->all = hash_sample(hashes->all, size, first + i, buffer + i * SAMPLE_BYTES);
            hashes->each[first + i] = hash_sample(0, size, first + i, buffer + i * SAMPLE_BYTES);
        }
    }
    if (buffer)
        dma_free(buffer, SAMPLES_AT_ONCE * SAMPLE_BYTES);
    return rc;
}

/* A split has its base's, unless a write to another part could change that. */
static uint64_t stamp_of(struct bdev *source)
{
    while (source->base && !source->on_volume && source->base->read_only)
        source = (struct bdev *)source->base;
    return source->ops->stamp ? source->ops->stamp(source) : 0;
}

static bool has_waited_too_long(const void *unused, uint64_t waited_ns)
{
    return waited_ns > TIMEOUT_NS;
}

int lvol_identify_source(struct bdev *source, struct lvol_source_id *id, struct error *error)
{
    struct lvol_batch batch = {source, .gives_up = has_waited_too_long};
    uint64_t size = source->size;
    struct fingerprint hashes;
    CONTROL_UNLOCKED("its storage");

    uuid_copy(id->uuid, source->uuid);
    id->stamp = stamp_of(source);

    int rc = take_fingerprint(&batch, size, &hashes);
    id->fingerprint = hashes.all;
    if (rc == -ECANCELED)
        return fail(error, -ETIMEDOUT, "bdev '%s' does not answer", source->name);
    return rc < 0 ? fail(error, rc, "cannot read bdev '%s'", source->name) : 0;
}

static bool is_stopping(const void *external, uint64_t waited_ns)
{
    return load_acquire(&((const struct lvol_external *)external)->stopping);
}

/* What the thread remembers. The hashes are the recorded image's while the state is good. */
struct checker {
    struct lvol_external *external;
    struct fingerprint hashes;
    uint64_t stamp, whole_ns; /* as of the last whole check */
    unsigned glances;
    bool was_read; /* since then */
};

/* Returns 1 if it has changed. */
static int check_whole(struct checker *checker, uint64_t stamp)
{
    struct lvol_external *external = checker->external;
    struct lvol_batch batch = {external->user.bdev, .gives_up = is_stopping, .context = external};
    struct fingerprint hashes;

    checker->stamp = stamp;
    checker->whole_ns = clock_ns();
    checker->was_read = false;
    if (bdev_size(batch.base) != external->size || stamp != external->id.stamp)
        return 1;

    int rc =
        take_fingerprint(&batch, external->size, &hashes) ?: hashes.all != external->id.fingerprint;
    if (rc == 0)
        checker->hashes = hashes;
    return rc;
}

/* Likewise. Whoever replaces an image in place writes its start first. The others take turns. */
static int glance(struct checker *checker)
{
    struct lvol_external *external = checker->external;
    struct lvol_batch batch = {external->user.bdev, .gives_up = is_stopping, .context = external};
    unsigned numbers[] = {0, ++checker->glances % sample_count(external->size)};
    char *buffer = dma_alloc(ARRAY_SIZE(numbers) * SAMPLE_BYTES);

    if (!buffer)
        return -ENOMEM;
    for (unsigned i = 0; i < ARRAY_SIZE(numbers); i++)
        add_sample(&batch, external->size, numbers[i], buffer + i * SAMPLE_BYTES);

    int rc = lvol_batch_wait(&batch);
    for (unsigned i = 0; rc == 0 && i < ARRAY_SIZE(numbers); i++)
        rc = hash_sample(0, external->size, numbers[i], buffer + i * SAMPLE_BYTES) !=
             checker->hashes.each[numbers[i]];
    dma_free(buffer, ARRAY_SIZE(numbers) * SAMPLE_BYTES);
    return rc;
}

static void await_wake(struct lvol_external *external)
{
    struct timespec until;

    clock_gettime(CLOCK_MONOTONIC, &until);
    until.tv_sec++;
    sem_clockwait(&external->wake, CLOCK_MONOTONIC, &until);
    while (sem_trywait(&external->wake) == 0)
        ;
}

static void *keep_checking(void *argument)
{
    struct lvol_external *external = argument;
    struct checker checker = {external};

    for (; !load_acquire(&external->stopping); await_wake(external)) {
        uint64_t wanted = load_acquire(&external->checks_wanted);
        uint64_t renewals = load_acquire(external->renewals);
        uint64_t stamp = stamp_of(external->user.bdev);
        enum lvol_source_state state = load_relaxed(&external->state);
        bool is_in_doubt = state < LVOL_SOURCE_GOOD || stamp != checker.stamp ||
                           renewals != external->checked_renewals;
        bool was_read = __atomic_exchange_n(&external->was_read, false, __ATOMIC_RELAXED);

        checker.was_read |= was_read;

        bool is_due = clock_ns() - checker.whole_ns > PERIOD_NS &&
                      (state == LVOL_SOURCE_CHANGED || checker.was_read);
        if (!is_in_doubt && !is_due && !was_read && wanted == external->checks_done)
            continue;

        bool is_whole = is_in_doubt || is_due || state != LVOL_SOURCE_GOOD ||
                        load_relaxed(&external->whole_wanted) > external->checks_done;
        int rc = is_whole ? check_whole(&checker, stamp) : glance(&checker);
        if (renewals != load_acquire(external->renewals)) {
            sem_post(&external->wake);
            continue;
        }
        if (rc > 0 && state != LVOL_SOURCE_CHANGED)
            log_error("bdev '%s' is not the image that it was when volumes were cloned from it. "
                      "Their reads of it fail until it is",
                      external->name);
        if (rc >= 0 || is_in_doubt)
            store_release(&external->state, rc < 0   ? LVOL_SOURCE_UNREADABLE
                                            : rc > 0 ? LVOL_SOURCE_CHANGED
                                                     : LVOL_SOURCE_GOOD);
        store_release(&external->checked_renewals, renewals);
        if (wanted != external->checks_done)
            store_relaxed(&external->check_status, rc);
        store_release(&external->checks_done, wanted);
    }
    return NULL;
}

int lvol_checker_start(struct lvol_external *external)
{
    external->stopping = false;

    int rc = -pthread_create(&external->checker, NULL, keep_checking, external);
    if (rc == 0)
        pthread_setname_np(external->checker, "lazy-source");
    return rc;
}

void lvol_checker_stop(struct lvol_external *external)
{
    store_release(&external->stopping, true);
    sem_post(&external->wake);
    pthread_join(external->checker, NULL);
}

/* The source may go whenever the store's lock is given up, so it is looked up each time. */
int lvol_check_source(struct lvol *lvol, enum lvol_scrutiny scrutiny, const struct job *job,
                      struct error *error)
{
    const struct lvol_external *asked = NULL;
    uint64_t number = 0;
    int rc = 1;

    for (int ms = 0; rc > 0 && !job_cancelled(job); ms = MIN(ms + 1, JOB_POLL_MS_MAX)) {
        poll(NULL, 0, ms);
        lvol_lock(lvol->store);

        struct lvol_external *external = lvol->external;
        if (external && external != asked) {
            number = external->checks_wanted + 1;
            if (scrutiny == LVOL_CHECK_WHOLE)
                store_relaxed(&external->whole_wanted, number);
            store_release(&external->checks_wanted, number);
            sem_post(&external->wake);
            asked = external;
        }
        if (!external)
            rc = 0;
        else if (load_acquire(&external->state) == LVOL_SOURCE_ABSENT)
            rc = fail_for(error, -ENODEV, "source_missing", "bdev", external->name,
                          "volume '%s' reads from bdev '%s', which is not there", lvol->bdev.name,
                          external->name);
        else if (load_acquire(&external->checks_done) < number)
            rc = 1;
        else if ((rc = load_relaxed(&external->check_status)) > 0)
            rc = fail_for(error, -ESTALE, "source_changed", "bdev", external->name,
                          "bdev '%s' has changed since volume '%s' was cloned from it",
                          external->name, lvol->bdev.name);
        else if (rc < 0)
            error_format(error, rc, "cannot read bdev '%s'", external->name);
        lvol_unlock(lvol->store, 0, NULL);
    }
    return rc > 0 ? -ECANCELED : rc;
}

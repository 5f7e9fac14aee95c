#include "target/spdk/queue_depth.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "base/clock.h"
#include "bdev/core/stats.h"
#include "target/rpc/method.h"

/** @section Statistics and health (rpc.md#statistics) */

/* Each sample interrupts every busy reactor. */
#define PERIOD_US_MIN 100
#define PERIOD_US_MAX 86400000000ULL

struct sampler {
    const struct bdev_stats *stats; /* the bdev's, by which its requests are known */
    uint64_t period_us, sampled_ns;
    uint64_t depth, busy_ns, weighted_us;
    bool is_due;
    LIST_ENTRY(sampler) link;
};

/* Guards all that follows. Its holder waits only for reactors. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static LIST_HEAD(, sampler) samplers;
static pthread_t thread;
static bool has_thread, stopping;

static struct sampler *find(const struct bdev_stats *stats)
{
    struct sampler *sampler;

    LIST_FOREACH (sampler, &samplers, link)
        if (sampler->stats == stats)
            break;
    return sampler;
}

static uint64_t due_ns(const struct sampler *sampler)
{
    return sampler->sampled_ns + MAX(sampler->period_us, PERIOD_US_MIN) * NS_PER_US;
}

/* A frame with no function names this reactor's statistics of a bdev that the request is in. */
static void count_on_reactor(void *unused)
{
    for (struct bdev_link *link = bdev_flight()->next; link != bdev_flight(); link = link->next) {
        const struct bdev_io *io = container_of(link, struct bdev_io, flight);

        for (const struct bdev_frame *frame = io->frames; frame < io->frames + io->depth; frame++) {
            const struct bdev_stats *own = frame->context;
            struct sampler *sampler = frame->function ? NULL : find(own - reactor_self->index);

            if (sampler && sampler->is_due)
                sampler->depth++;
        }
    }
}

/* A sample stands for the time since the last, which can be longer than the period. */
static uint64_t take_samples(void)
{
    uint64_t now = clock_ns(), next = now + NS_PER_S;
    struct sampler *sampler;
    bool any_is_due = false;

    LIST_FOREACH (sampler, &samplers, link) {
        any_is_due |= sampler->is_due = due_ns(sampler) <= now;
        sampler->depth = sampler->is_due ? 0 : sampler->depth;
    }
    for (unsigned i = 0; any_is_due && i < reactor_count; i++)
        if (bdev_io_any_in_flight(i))
            reactor_call(reactors[i], count_on_reactor, NULL);
    LIST_FOREACH (sampler, &samplers, link) {
        if (sampler->is_due) {
            sampler->busy_ns += sampler->depth ? now - sampler->sampled_ns : 0;
            sampler->weighted_us += sampler->depth * ((now - sampler->sampled_ns) / NS_PER_US);
            sampler->sampled_ns = now;
        }
        next = MIN(next, due_ns(sampler));
    }
    /* However long that took, others get their turn at the lock. */
    return MAX(next, clock_ns() + PERIOD_US_MIN / 2 * NS_PER_US);
}

static void *sampler_main(void *unused)
{
    pthread_setname_np(pthread_self(), "queue-depth");
    pthread_mutex_lock(&lock);
    while (!stopping) {
        uint64_t next = take_samples();
        struct timespec deadline = {(time_t)(next / NS_PER_S), (long)(next % NS_PER_S)};

        if (LIST_EMPTY(&samplers))
            pthread_cond_wait(&changed, &lock);
        else
            pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void set_period(const struct bdev *bdev, uint64_t period_us)
{
    pthread_mutex_lock(&lock);
    struct sampler *sampler = find(bdev->stats);

    if (!sampler && period_us) {
        sampler = must_alloc(sizeof(*sampler));
        *sampler = (struct sampler){.stats = bdev->stats, .sampled_ns = clock_ns()};
        LIST_INSERT_HEAD(&samplers, sampler, link);
    }
    if (period_us) {
        sampler->period_us = period_us;
        pthread_cond_signal(&changed);
    } else if (sampler) {
        LIST_REMOVE(sampler, link);
        free(sampler);
    }
    pthread_mutex_unlock(&lock);
}

void queue_depth_describe(const struct bdev *bdev, json_t *entry)
{
    pthread_mutex_lock(&lock);
    const struct sampler *sampler = find(bdev->stats);

    if (sampler)
        json_object_update_new(entry,
                               json_pack("{sI sI sI sI}", "queue_depth_polling_period",
                                         (json_int_t)sampler->period_us, "queue_depth",
                                         (json_int_t)sampler->depth, "io_time",
                                         (json_int_t)(sampler->busy_ns / NS_PER_US),
                                         "weighted_io_time", (json_int_t)sampler->weighted_us));
    pthread_mutex_unlock(&lock);
}

void queue_depth_forget(const struct bdev *bdev)
{
    set_period(bdev, 0);
}

void queue_depth_stop(void)
{
    pthread_mutex_lock(&lock);
    stopping = true;
    pthread_cond_signal(&changed);
    pthread_mutex_unlock(&lock);
    if (has_thread)
        pthread_join(thread, NULL);
}

/**
 * Sample a bdev's requests in flight. Its entry in `bdev_get_iostat` then has
 * `queue_depth_polling_period`, the last sample as `queue_depth`, the microseconds with any request
 * as `io_time`, and those times the depth as `weighted_io_time`. It ends with a restart, or
 * a move of the bdev.
 *
 * @param period: Microseconds, or 0 to stop. Samples are at least 100 apart
 */
RPC_METHOD_THAT(RPC_LOOKS, bdev_set_qd_sampling_period)
{
    const struct bdev *bdev;
    const char *name;
    uint64_t period;

    if (!rpc_parse(params, error, REQUIRED("name", &name), REQUIRED("period", &period)) ||
        !(bdev = bdev_find(name, error)))
        return NULL;
    if (period > PERIOD_US_MAX)
        return rpc_true_unless(fail(error, -EINVAL, "'period' is in microseconds, up to a day"));

    int rc = has_thread || !period ? 0 : -pthread_create(&thread, NULL, sampler_main, NULL);
    if (rc < 0)
        return rpc_true_unless(fail(error, rc, "cannot start the thread that takes samples"));
    has_thread |= period > 0;
    set_period(bdev, period);
    return json_true();
}

#include "vhost/ring/placement.h"

#include "vhost/ring/poll_set.h"

/* Below this, a reactor answers promptly, and moving a queue would only wake another core. */
#define BUSY_SHARE 0.6
/* A move must lower the busier of the two by this much. That keeps queues from going to and fro. */
#define MIN_GAIN 0.1

static unsigned reserved[REACTORS_MAX];

uint64_t placement_near(uint64_t allowed, uint64_t numa_nodes)
{
    uint64_t near = 0;

    for (unsigned i = 0; i < reactor_count; i++)
        if (reactors[i]->numa_nodes & numa_nodes)
            near |= BIT(i);
    return allowed & near ?: allowed;
}

unsigned placement_queue_count(const struct reactor *reactor)
{
    return load_relaxed(&reserved[reactor->index]);
}

struct reactor *placement_choose(uint64_t allowed)
{
    struct reactor *best = NULL;

    for (unsigned i = 0; i < reactor_count; i++)
        if (allowed & BIT(i) &&
            (!best || placement_queue_count(reactors[i]) < placement_queue_count(best)))
            best = reactors[i];
    ASSERT(best);
    return best;
}

int placement_reserve(struct reactor *reactor, struct error *error)
{
    if (__atomic_fetch_add(&reserved[reactor->index], 1, __ATOMIC_RELAXED) < REACTOR_QUEUES_MAX)
        return 0;
    placement_release(reactor);
    return fail(error, -ENOSPC, "the reactor on CPU %d has its limit of %d queues", reactor->cpu,
                REACTOR_QUEUES_MAX);
}

void placement_release(struct reactor *reactor)
{
    __atomic_fetch_sub(&reserved[reactor->index], 1, __ATOMIC_RELAXED);
}

bool placement_find_move(const double *busy, unsigned busy_count, const struct queue_load *queues,
                         unsigned queue_count, struct queue_move *move)
{
    uint64_t requests[REACTORS_MAX] = {0};
    double best_gain = 0;

    for (unsigned i = 0; i < queue_count; i++)
        requests[queues[i].reactor] += queues[i].requests;
    for (unsigned i = 0; i < queue_count; i++) {
        unsigned from = queues[i].reactor;

        if (busy[from] < BUSY_SHARE || !queues[i].requests)
            continue;
        /* A queue is taken to cost its share of the reactor's requests. */
        double load = busy[from] * queues[i].requests / requests[from];
        for (unsigned to = 0; to < busy_count; to++) {
            double gain = MIN(load, busy[from] - busy[to] - load);

            if (queues[i].allowed & BIT(to) && gain > best_gain && gain >= MIN(MIN_GAIN, load) &&
                busy[from] - busy[to] >= 2 * MIN_GAIN) {
                best_gain = gain;
                *move = (struct queue_move){i, to};
            }
        }
    }
    return best_gain > 0;
}
